#include "trace/window.h"

void pp_window_reset(struct window *window, size_t span_room)
{
    window->span_room = span_room;
    for (size_t i = 0; i < ALL_SERIES; i++)
        window->courses[i].changed = false;
    for (size_t i = 0; i < ACTIVITIES; i++)
        window->spans[i].count = window->spans[i].omitted = 0;
}

static void move_to(struct course *course, struct point point)
{
    if (!course->changed || point.value > course->peak.value)
        course->peak = point;
    course->last = point;
    course->changed = true;
}

bool pp_window_add_point(struct window *window, enum series series, struct point point)
{
    bool is_new = point.value != window->courses[series].last.value;
    if (is_new)
        move_to(&window->courses[series], point);
    return is_new;
}

void pp_window_repeat(struct window *window, int64_t time)
{
    for (struct course *course = window->courses; course < window->courses + ALL_SERIES; course++) {
        if (!course->changed)
            move_to(course, (struct point){time, course->last.value});
    }
}

static int64_t duration(const struct timed_span *span)
{
    return span->end - span->start;
}

void pp_window_add_span(struct window *window, enum activity activity, struct timed_span span)
{
    struct span_set *set = &window->spans[activity];
    if (set->count < window->span_room) {
        set->kept[set->count++] = span;
        return;
    }
    struct timed_span *shortest = set->kept;
    for (struct timed_span *other = set->kept; other < set->kept + set->count; other++) {
        if (duration(other) < duration(shortest))
            shortest = other;
    }
    if (duration(&span) > duration(shortest))
        *shortest = span;
    set->omitted++;
}
