#include "support/mock_tree.h"

#include "support/harness.h"

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

static int remove_entry(const char *path, const struct stat *facts, int type, struct FTW *place)
{
    (void)facts;
    (void)type;
    (void)place;
    return remove(path);
}

static void remove_tree(void *root)
{
    REQUIRE(nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS) == 0);
}

const char *new_mock_tree(const char *const *files)
{
    static char root[] = "/tmp/pinpool-test-XXXXXX";
    REQUIRE(mkdtemp(root) != NULL);
    defer(remove_tree, root);
    for (; *files; files += 2) {
        char path[256];
        (void)snprintf(path, sizeof path, "%s/%s", root, files[0]);
        for (char *slash = path + sizeof root; (slash = strchr(slash, '/')); *slash++ = '/') {
            *slash = '\0';
            mkdir(path, 0700);
        }
        FILE *file = fopen(path, "w");
        REQUIRE(file && fputs(files[1], file) >= 0 && fclose(file) == 0);
    }
    return root;
}
