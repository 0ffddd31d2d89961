/* Reading the kernel's small text files. A path is made as printf would make it. */
#ifndef PINPOOL_BASE_FILES_H
#define PINPOOL_BASE_FILES_H

/*
 * Calls visit with each line, less its end, which it may change. A file that cannot be read has no
 * lines: a container may hide any of them.
 */
void pp_read_lines(void (*visit)(char *line, void *context), void *context, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

#endif
