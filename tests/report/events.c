#include "report/events.h"

#include "support/mock_tree.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

void enter_scratch(void)
{
    REQUIRE(chdir(new_mock_tree((const char *const[]){NULL})) == 0);
}

pinpool_pool *traced_pool(const char *options)
{
    char text[200];
    pinpool_pool *pool;
    enter_scratch();
    (void)snprintf(text, sizeof text, "trace=" TRACE ",%s", options);
    OK(pinpool_create(on_source(text), &pool));
    return pool;
}

uint64_t number_after(const char *text, const char *key)
{
    char quoted[64];
    int length = snprintf(quoted, sizeof quoted, "\"%s\":", key);
    const char *at = strstr(text, quoted);
    if (!at)
        fail_at(__FILE__, __LINE__, "no %s in %.300s", quoted, text);
    char *end;
    uint64_t number = strtoull(at + length, &end, 10);
    REQUIRE(end > at + length);
    return number;
}

static void add_event(struct events *events, const char *line)
{
    bool is_span = strstr(line, "\"ph\":\"X\"");
    bool is_counter = strstr(line, "\"ph\":\"C\"");
    if (is_counter && events->count > 0)
        REQUIRE(number_after(line, "ts") > number_after(events->last_line, "ts"));
    events->count++;
    (void)snprintf(events->last_line, sizeof events->last_line, "%s", line);
    if (!is_span && !is_counter)
        return;
    events->last = number_after(line, is_span ? "bytes" : "value");
    events->sum += events->last;
    events->peak = max_size(events->peak, events->last);
    events->microseconds += is_span ? number_after(line, "dur") : 0;
    events->omitted += strstr(line, "omitted") ? number_after(line, "omitted") : 0;
}

struct events events_in(const char *path, const char *name)
{
    struct events events = {0};
    char start[64];
    char line[sizeof events.last_line];
    (void)snprintf(start, sizeof start, "{\"name\":\"%s\",", name);
    FILE *file = fopen(path, "r");
    REQUIRE(file && fgets(line, sizeof line, file) && strcmp(line, "[\n") == 0);
    /* A line without its end is still being written. */
    while (fgets(line, sizeof line, file) && strchr(line, '\n')) {
        REQUIRE(!events.closed && line[0] == '{');
        events.closed = strstr(line, "}}]\n");
        REQUIRE(events.closed || strstr(line, "}},\n"));
        if (strncmp(line, start, strlen(start)) == 0)
            add_event(&events, line);
    }
    REQUIRE(feof(file) && fclose(file) == 0);
    return events;
}

struct events events_named(const char *name)
{
    return events_in(TRACE, name);
}

void await_value(const char *name, uint64_t value)
{
    for (int waited = 0; events_named(name).last != value; waited++) {
        if (waited == 10000)
            fail_at(__FILE__, __LINE__, "%s is not %zu: %s", name, value,
                    events_named(name).last_line);
        sleep_ms(2);
    }
}

size_t size_of_file(const char *path)
{
    struct stat facts;
    REQUIRE(stat(path, &facts) == 0);
    return (size_t)facts.st_size;
}
