/* A stand-in for /proc and /sys, removed after the test. */
#ifndef PINPOOL_TESTS_MOCK_TREE_H
#define PINPOOL_TESTS_MOCK_TREE_H

/* files is path, content, path, content, ..., NULL. Gives the tree's root. Once in a test. */
const char *new_mock_tree(const char *const *files);

#endif
