/* The folder that "pinpool run" puts first on LD_LIBRARY_PATH. Whoever can change it runs code. */
#include "run.h"

#include "../interpose/settings.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <limits.h>
#include <pwd.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

/*
 * A child on another node may see this folder too, and have its driver elsewhere. The interposer's
 * run path has a folder for the driver that was found, and then one for each of these.
 */
static const char *const usual_drivers[] = {
#ifdef __aarch64__
    "/usr/lib/aarch64-linux-gnu/libcuda.so.1",
#else
    "/usr/lib/x86_64-linux-gnu/libcuda.so.1",
#endif
    "/usr/lib64/libcuda.so.1",
    "/usr/local/nvidia/lib64/libcuda.so.1",
};

/*
 * Only the loader expands $PLATFORM, to one of these. So linkers, and programs that search
 * LD_LIBRARY_PATH for a libcuda to link against, do not find the interposer, which lacks most
 * calls.
 */
static const char *const platforms[] = {"x86_64", "haswell", "xeon_phi", "aarch64"};

/* With an access list, the group's bits are those of the users in it too. */
static bool is_own_group(const char *path, gid_t id)
{
    const struct passwd *user = getpwuid(geteuid());
    const struct group *group = user && user->pw_gid == id ? getgrgid(id) : NULL;
    return group && strcmp(group->gr_name, user->pw_name) == 0 && !*group->gr_mem &&
           getxattr(path, "system.posix_acl_access", NULL, 0) < 0;
}

/* In a sticky folder, others cannot replace what is ours. */
static bool is_safe(const char *path, bool may_be_sticky)
{
    char part[PATH_MAX];
    (void)snprintf(part, sizeof part, "%s", path);
    for (;; may_be_sticky = true) {
        struct stat facts;
        if (stat(*part ? part : "/", &facts) != 0 ||
            (facts.st_uid != geteuid() && facts.st_uid != 0))
            return false;
        bool is_open =
            (facts.st_mode & S_IWOTH) ||
            ((facts.st_mode & S_IWGRP) && !is_own_group(*part ? part : "/", facts.st_gid));
        if (is_open && !(may_be_sticky && (facts.st_mode & S_ISVTX)))
            return false;
        if (!*part)
            return true;
        *strrchr(part, '/') = '\0';
    }
}

/* Makes a folder and its parents, but none inside another user's. Gives its real path in place. */
static bool make_place(char *path, char place[PATH_MAX]) /* NOLINT(misc-no-recursion) */
{
    char *slash = strrchr(path, '/');
    if (!realpath(path, place) && slash != path) {
        *slash = '\0';
        bool has_parent = make_place(path, place);
        *slash = '/';
        if (!has_parent)
            return false;
        (void)mkdir(path, 0700);
    }
    return realpath(path, place) && is_safe(place, true);
}

/* Each step may be repeated, so several commands can start at once. */
static bool add_link(int folder, const char *name, const char *target)
{
    return symlinkat(target, folder, name) == 0 || errno == EEXIST;
}

static bool fill(int folder, const char *interposer, const char *driver)
{
    bool is_done = true;
    for (size_t i = 0; i <= sizeof usual_drivers / sizeof *usual_drivers; i++) {
        char name[64];
        int length = sprintf(name, "driver-%zu", i);
        (void)mkdirat(folder, name, 0700);
        (void)sprintf(name + length, "/" REAL_DRIVER);
        is_done = is_done && add_link(folder, name, i == 0 ? driver : usual_drivers[i - 1]);
    }
    is_done = is_done && add_link(folder, "libcuda.so.1", interposer) &&
              add_link(folder, "libcuda.so", interposer);
    for (size_t i = 0; i < sizeof platforms / sizeof *platforms; i++)
        is_done = is_done && add_link(folder, platforms[i], ".");
    return is_done;
}

/* Follows no link. */
static void remove_tree(int parent, const char *name) /* NOLINT(misc-no-recursion): two levels */
{
    int folder = openat(parent, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    DIR *entries = folder < 0 ? NULL : fdopendir(folder);
    for (const struct dirent *entry; entries && (entry = readdir(entries));) {
        if (entry->d_name[0] != '.')
            remove_tree(folder, entry->d_name);
    }
    if (entries)
        closedir(entries);
    (void)unlinkat(parent, name, entries ? AT_REMOVEDIR : 0);
}

/* Those whose interposer is gone. A child that then misses its folder runs as it would have. */
static void remove_stale_folders(DIR *place)
{
    for (const struct dirent *entry; (entry = readdir(place));) {
        char link[sizeof entry->d_name + 16];
        struct stat facts;
        (void)sprintf(link, "%s/libcuda.so.1", entry->d_name);
        if (entry->d_name[0] != '.' &&
            fstatat(dirfd(place), link, &facts, AT_SYMLINK_NOFOLLOW) == 0 &&
            fstatat(dirfd(place), link, &facts, 0) != 0 && errno == ENOENT)
            remove_tree(dirfd(place), entry->d_name);
    }
}

static uint64_t add_to_hash(uint64_t hash, const char *text)
{
    do
        hash = (hash ^ (unsigned char)*text) * 0x100000001b3;
    while (*text++);
    return hash;
}

static char *make_in(const char *base, const char *below, const char *interposer,
                     const char *driver)
{
    char wanted[PATH_MAX];
    char path[PATH_MAX];
    char name[17];
    if (!base || *base != '/' || strlen(base) > PATH_MAX / 2)
        return NULL;
    (void)sprintf(wanted, "%s%s/pinpool/run", base, below);
    /* LD_LIBRARY_PATH has no way to quote these. */
    DIR *place = make_place(wanted, path) && is_safe(path, false) && !strpbrk(path, ":;$")
                     ? opendir(path)
                     : NULL;
    if (!place)
        return NULL;
    uint64_t hash = add_to_hash(add_to_hash(0xcbf29ce484222325, interposer), driver);
    (void)sprintf(name, "%016llx", (unsigned long long)hash);
    if (mkdirat(dirfd(place), name, 0700) == 0)
        remove_stale_folders(place);
    int folder = openat(dirfd(place), name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    struct stat facts;
    char *entry = NULL;
    if (folder < 0 || fstat(folder, &facts) != 0 || facts.st_uid != geteuid() ||
        (facts.st_mode & (S_IWGRP | S_IWOTH)) || !fill(folder, interposer, driver) ||
        asprintf(&entry, "%s/%s/$PLATFORM", path, name) < 0)
        entry = NULL;
    if (folder >= 0)
        close(folder);
    closedir(place);
    return entry;
}

/* Not /tmp: on another node, anyone could make the same path there. */
char *make_loader_folder(const char *interposer, const char *driver)
{
    const char *const places[][2] = {{getenv("XDG_CACHE_HOME"), ""},
                                     {getenv("HOME"), "/.cache"},
                                     {getenv("XDG_RUNTIME_DIR"), ""}};
    char *entry = NULL;
    for (size_t i = 0; i < sizeof places / sizeof *places && !entry; i++)
        entry = make_in(places[i][0], places[i][1], interposer, driver);
    return entry;
}
