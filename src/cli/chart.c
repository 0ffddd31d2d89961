#include "chart.h"

static void raise_to(double *value, double least)
{
    if (*value < least)
        *value = least;
}

/* Of a time since the trace's start. */
static int column_at(const struct chart *chart, double time)
{
    double column = time / chart->span * COLUMNS;
    return column < COLUMNS ? (int)column : COLUMNS - 1;
}

static double end_of(const struct trace *trace, const struct event *event)
{
    return event->time - trace->start + (event->kind <= PINNED ? 0 : event->amount);
}

/*
 * Each counter is written by itself, so two may be of different moments, and add up to more than
 * there ever was. The stack ends at the pinned bytes, unless that would hide a peak of use.
 */
static void stack(const double values[COUNTERS], double tops[COUNTERS])
{
    double most = 0;
    for (enum kind kind = 0; kind <= PINNED; kind++)
        raise_to(&most, kind == CACHED ? 0 : values[kind]);
    double sum = 0;
    for (enum kind kind = 0; kind < PINNED; kind++) {
        sum += values[kind];
        tops[kind] = sum < most ? sum : most;
    }
    tops[PINNED] = values[PINNED];
}

/* Even values that hold for an instant raise their column, so no peak is lost. */
static void hold(struct chart *chart, const double values[COUNTERS], double from, double until)
{
    double tops[COUNTERS];
    stack(values, tops);
    int last = column_at(chart, until);
    for (enum kind kind = 0; kind <= PINNED; kind++) {
        raise_to(&chart->highest, tops[kind]);
        for (int column = column_at(chart, from); column <= last; column++)
            raise_to(&chart->tops[kind][column], tops[kind]);
    }
}

static void mark(struct chart *chart, const struct trace *trace, const struct event *event)
{
    int last = column_at(chart, end_of(trace, event));
    for (int column = column_at(chart, event->time - trace->start); column <= last; column++)
        chart->marked[event->kind][column] = true;
    chart->counts[event->kind] += 1 + event->omitted;
    chart->omits[event->kind] |= event->omitted > 0;
    chart->durations[event->kind] += event->amount;
}

void chart_reduce(struct chart *chart, const struct trace *trace)
{
    chart->span = 1;
    for (size_t i = 0; i < trace->count; i++)
        raise_to(&chart->span, end_of(trace, &trace->events[i]));
    double values[COUNTERS] = {0};
    double since = 0;
    for (size_t i = 0; i < trace->count; i++) {
        const struct event *event = &trace->events[i];
        if (event->kind > PINNED) {
            mark(chart, trace, event);
            continue;
        }
        /* Counters of one time change together: bytes that move between two are stacked once. */
        double time = event->time - trace->start;
        if (time > since)
            hold(chart, values, since, time);
        since = time;
        values[event->kind] = event->amount;
        raise_to(&chart->peaks[event->kind], event->amount);
    }
    hold(chart, values, since, chart->span);
}
