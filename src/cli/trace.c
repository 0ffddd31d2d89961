/*
 * What a trace's events mean. The header may come anywhere, and only it says that this is a pool's
 * trace, and of which process. So events are kept as they are, and judged at the end.
 */
#include "trace.h"

#include "elements.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { NEWEST_FORMAT = 1 };

static const struct {
    const char *name;
    const char *phase;
} kinds[KINDS] = {
    [LIVE] = {"live_bytes", "C"},
    [PENDING] = {"pending_bytes", "C"},
    [HELD] = {"held_bytes", "C"},
    [CACHED] = {"cached_bytes", "C"},
    [PINNED] = {"pinned_bytes", "C"},
    [WAIT] = {"wait", "X"},
    [PIN] = {"pin", "X"},
    [UNPIN] = {"unpin", "X"},
    [LIMIT] = {"limit", "i"},
};

struct reader {
    struct trace *trace;
    const char *name;
    size_t capacity;
    bool named_pinpool; /* by the event before the header */
    bool has_header;
    double process;
};

static bool has_text(const json_t *object, const char *key, const char *text)
{
    const char *value = json_string_value(json_object_get(object, key));
    return value && strcmp(value, text) == 0;
}

/* NAN unless it is a number that 64 bits hold, which keeps all later arithmetic finite. */
static double quantity(const json_t *object, const char *key)
{
    const json_t *value = json_object_get(object, key);
    double number = json_is_number(value) ? json_number_value(value) : -1;
    return number >= 0 && number <= 0x1p64 ? number : NAN;
}

static enum outcome damaged(const struct reader *reader, uint64_t line, const char *reason)
{
    return complain(FAILED_IO, "%s is damaged at line %" PRIu64 ": %s", reader->name, line, reason);
}

static enum outcome take_header(struct reader *reader, const json_t *element, uint64_t line)
{
    struct trace *trace = reader->trace;
    const json_t *args = json_object_get(element, "args");
    double format = quantity(args, "format");
    if (format > NEWEST_FORMAT)
        return complain(
            FAILED_IO,
            "%s is in trace format %g, and pinpool %s reads up to %d; plot it with a newer pinpool",
            reader->name, format, pinpool_version(), NEWEST_FORMAT);
    if (reader->has_header)
        return complain(FAILED_IO,
                        "%s has a second pool's trace at line %" PRIu64
                        "; plot each from its own file",
                        reader->name, line);
    trace->start = quantity(element, "ts");
    trace->budget = quantity(args, "max_pinned_bytes");
    if (format != NEWEST_FORMAT || isnan(trace->start) || isnan(trace->budget))
        return damaged(reader, line, "the header needs a valid ts, format and max_pinned_bytes");
    const char *source = json_string_value(json_object_get(args, "source"));
    (void)snprintf(trace->source, sizeof trace->source, "%s", source ? source : "");
    reader->process = quantity(element, "pid");
    reader->has_header = true;
    return SUCCEEDED;
}

static enum outcome take_event(struct reader *reader, const json_t *element, uint64_t line,
                               enum kind kind)
{
    struct trace *trace = reader->trace;
    if (trace->count == reader->capacity) {
        reader->capacity = 2 * reader->capacity + 1024;
        struct event *events = reallocarray(trace->events, reader->capacity, sizeof *events);
        if (!events)
            return cannot("read", reader->name);
        trace->events = events;
    }
    struct event event = {.time = quantity(element, "ts"),
                          .process = quantity(element, "pid"),
                          .line = line,
                          .order = (uint32_t)trace->count,
                          .kind = kind};
    const json_t *args = json_object_get(element, "args");
    if (kind != LIMIT)
        event.amount = kind <= PINNED ? quantity(args, "value") : quantity(element, "dur");
    if (json_object_get(args, "omitted"))
        event.omitted = quantity(args, "omitted");
    trace->events[trace->count++] = event;
    return SUCCEEDED;
}

static bool take_element(const json_t *element, uint64_t line, void *context)
{
    struct reader *reader = context;
    if (has_text(element, "name", "pinpool") && has_text(element, "ph", "i"))
        return take_header(reader, element, line) == SUCCEEDED;
    if (has_text(element, "name", "process_name"))
        reader->named_pinpool |= has_text(json_object_get(element, "args"), "name", "pinpool");
    for (enum kind kind = 0; kind < KINDS; kind++)
        if (has_text(element, "name", kinds[kind].name) &&
            has_text(element, "ph", kinds[kind].phase))
            return take_event(reader, element, line, kind) == SUCCEEDED;
    return true;
}

static enum outcome judge_ending(const struct reader *reader, const struct ending *ending)
{
    const char *name = reader->name;
    bool is_ours = reader->has_header || reader->named_pinpool;
    if (ending->how == STOPPED)
        return FAILED_IO;
    if (ending->how == UNREADABLE)
        return complain(FAILED_IO, "cannot read %s: %s", name, ending->reason);
    if (ending->how == EMPTY)
        return complain(FAILED_IO, "%s is empty", name);
    if (ending->how == MALFORMED && is_ours)
        return damaged(reader, ending->line, ending->reason);
    if (ending->how == MALFORMED)
        return complain(FAILED_IO, "%s is not a pinpool trace: line %" PRIu64 ": %s", name,
                        ending->line, ending->reason);
    if (reader->has_header || (is_ours && ending->how == CUT_SHORT && reader->trace->count == 0))
        return SUCCEEDED;
    return complain(FAILED_IO,
                    "%s is not a pinpool trace: it %s the event named \"pinpool\" that the option "
                    "trace=PATH starts with",
                    name, ending->how == CUT_SHORT ? "ends without" : "lacks");
}

#define OUT_OF_RANGE(key) key " is not a number from 0 to 2^64"

static const char *flaw_of(const struct event *event)
{
    if (isnan(event->time))
        return OUT_OF_RANGE("ts");
    if (isnan(event->amount))
        return event->kind <= PINNED ? OUT_OF_RANGE("value") : OUT_OF_RANGE("dur");
    return isnan(event->omitted) ? OUT_OF_RANGE("omitted") : NULL;
}

/* A trace that was merged with a profiler's has other processes' events, under any names. */
static enum outcome keep_own_events(const struct reader *reader)
{
    struct trace *trace = reader->trace;
    size_t kept = 0;
    for (size_t i = 0; i < trace->count; i++) {
        struct event event = trace->events[i];
        if (islessgreater(event.process, reader->process))
            continue;
        if (flaw_of(&event))
            return damaged(reader, event.line, flaw_of(&event));
        if (event.time < trace->start)
            trace->start = event.time;
        trace->events[kept++] = event;
    }
    trace->count = kept;
    return SUCCEEDED;
}

static int by_time(const void *first, const void *second)
{
    const struct event *a = first;
    const struct event *b = second;
    if (a->time != b->time)
        return a->time < b->time ? -1 : 1;
    return (a->order > b->order) - (a->order < b->order);
}

enum outcome trace_read(struct trace *trace, const struct input *input)
{
    struct reader reader = {.trace = trace, .name = input->name};
    struct ending ending = elements_visit(input->descriptor, take_element, &reader);
    trace->cut_short = ending.how == CUT_SHORT;
    enum outcome outcome = judge_ending(&reader, &ending);
    if (outcome == SUCCEEDED)
        outcome = keep_own_events(&reader);
    if (outcome == SUCCEEDED && trace->count > 0)
        qsort(trace->events, trace->count, sizeof *trace->events, by_time);
    return outcome;
}
