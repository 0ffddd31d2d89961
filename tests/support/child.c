#include "support/child.h"

#include "support/expect.h"

#include <stdio.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

static int open_log(void)
{
    int log = memfd_create("log", 0);
    REQUIRE(log >= 0);
    return log;
}

/* Empties the log. */
static const char *take_text(int log)
{
    static char text[64 * KIB];
    ssize_t length = pread(log, text, sizeof text - 1, 0);
    REQUIRE(length >= 0 && ftruncate(log, 0) == 0 && lseek(log, 0, SEEK_SET) == 0);
    text[length] = '\0';
    return text;
}

void run_in_child(void (*body)(void *), void *argument)
{
    int log = open_log();
    pid_t child = fork();
    if (child == 0) {
        dup2(log, STDOUT_FILENO);
        dup2(log, STDERR_FILENO);
        report_failure = NULL;
        body(argument);
        _exit(0);
    }
    int status = -1;
    REQUIRE(child > 0 && waitpid(child, &status, 0) == child);
    const char *text = take_text(log);
    if (status != 0 || *text)
        fail_at(__FILE__, __LINE__, "the child gave status %#x, and printed: %s", status, text);
    close(log);
}

void start_reading_stderr(void)
{
    int log = open_log();
    REQUIRE(dup2(log, STDERR_FILENO) == STDERR_FILENO && close(log) == 0);
}

const char *read_stderr(void)
{
    return take_text(STDERR_FILENO);
}
