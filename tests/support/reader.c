#include "support/reader.h"

#include "support/fixtures.h"

#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MAX_DESCRIPTORS = 1024 };

struct reader start_reader(const void *block, size_t size)
{
    int ends[2];
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    pid_t pid = fork();
    if (pid == 0) {
        for (int file = STDERR_FILENO + 1; file < MAX_DESCRIPTORS; file++) {
            if (file != ends[0])
                close(file);
        }
        _exit(write(ends[0], "", 1) != 1 || read(ends[0], &(char){0}, 1) != 1 ||
              !all_bytes_are(block, size, 5));
    }
    close(ends[0]);
    REQUIRE(read(ends[1], &(char){0}, 1) == 1);
    return (struct reader){pid, ends[1]};
}

bool saw_its_bytes(struct reader reader)
{
    int status = -1;
    REQUIRE(write(reader.socket, "", 1) == 1 && waitpid(reader.pid, &status, 0) == reader.pid);
    close(reader.socket);
    return status == 0;
}
