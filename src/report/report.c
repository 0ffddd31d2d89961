/* Which figures a report has, and under which keys. */
#include <pinpool/report.h>

#include "base/clock.h"
#include "report/layout.h"
#include "report/snapshot.h"

#include <stdlib.h>

#define FIGURE(key, unit, value)                                                                   \
    {                                                                                              \
        key, unit, value                                                                           \
    }
#define COUNT(from, field) FIGURE(#field, UNIT_COUNT, (from)->field)
#define SIZE(from, field) FIGURE(#field, UNIT_BYTES, (from)->field)
#define TALLY(tally)                                                                               \
    COUNT(tally, blocks), SIZE(tally, live_bytes), SIZE(tally, pending_bytes),                     \
        SIZE(tally, held_bytes)
#define END FIGURE(NULL, UNIT_COUNT, 0)

struct report {
    const struct layout *layout;
    struct buffer out;
    size_t rows; /* of the table that is open */
    int64_t tick;
};

static void begin_table(struct report *report, const char *name)
{
    report->layout->begin_table(&report->out, name);
    report->rows = 0;
}

static void add_row(struct report *report, const struct figure *figures)
{
    report->layout->row(&report->out, figures, report->rows++ == 0);
}

static void end_table(struct report *report)
{
    report->layout->end_table(&report->out, report->rows == 0);
}

static void add_stats(struct report *report, const pinpool_stats *stats)
{
    const struct figure figures[] = {
        SIZE(stats, live_bytes),
        SIZE(stats, pending_bytes),
        SIZE(stats, held_bytes),
        SIZE(stats, cached_bytes),
        SIZE(stats, largest_free_bytes),
        SIZE(stats, pinned_bytes),
        SIZE(stats, peak_pinned_bytes),
        SIZE(stats, total_pinned_bytes),
        COUNT(stats, pin_calls),
        COUNT(stats, unpin_calls),
        SIZE(stats, max_pinned_bytes),
        SIZE(stats, reserved_bytes),
        SIZE(stats, metadata_bytes),
        COUNT(stats, live_blocks),
        COUNT(stats, total_blocks),
        COUNT(stats, waiters),
        COUNT(stats, total_waits),
        COUNT(stats, streams),
        COUNT(stats, events),
        COUNT(stats, event_queries),
        COUNT(stats, writes_after_free),
        END,
    };
    _Static_assert(ARRAY_LENGTH(figures) - 1 == sizeof *stats / sizeof(uint64_t),
                   "every statistic is reported");
    report->layout->record(&report->out, "stats", figures);
}

static struct figure age_of(const struct report *report, const struct holder_snapshot *holder)
{
    int64_t age = time_between_ticks(holder->oldest_tick, report->tick) / MILLISECOND;
    return (struct figure){"oldest_seconds", UNIT_MILLISECONDS,
                           holder->oldest_tick ? (uint64_t)age : UNKNOWN};
}

static void add_streams(struct report *report, const struct snapshot *snapshot)
{
    begin_table(report, "streams");
    for (size_t i = 0; i < snapshot->stream_count; i++) {
        const struct stream_snapshot *stream = &snapshot->streams[i];
        const struct figure figures[] = {
            COUNT(stream, id),
            FIGURE("handle", UNIT_ADDRESS, (uintptr_t)stream->handle),
            TALLY(&stream->holder.tally),
            age_of(report, &stream->holder),
            END,
        };
        add_row(report, figures);
    }
    end_table(report);
}

/* What graphs or failures keep is held once it is freed, and never pending. */
static void add_holder(struct report *report, const char *name,
                       const struct holder_snapshot *holder)
{
    const struct tally *tally = &holder->tally;
    const struct figure figures[] = {COUNT(tally, blocks), SIZE(tally, live_bytes),
                                     SIZE(tally, held_bytes), age_of(report, holder), END};
    report->layout->record(&report->out, name, figures);
}

static void add_group(struct report *report, struct figure name, const struct group_snapshot *group)
{
    const struct figure figures[] = {name,
                                     COUNT(group, slabs),
                                     SIZE(group, pinned_bytes),
                                     SIZE(group, cached_bytes),
                                     TALLY(&group->tally),
                                     END};
    if (group->pinned_bytes > 0)
        add_row(report, figures);
}

static void add_groups(struct report *report, const struct snapshot *snapshot)
{
    begin_table(report, "arenas");
    for (size_t i = 0; i < ARRAY_LENGTH(snapshot->arenas); i++)
        add_group(report, (struct figure){"id", UNIT_COUNT, i}, &snapshot->arenas[i]);
    end_table(report);
    begin_table(report, "size_classes");
    for (unsigned i = 0; i < ARRAY_LENGTH(snapshot->classes); i++) {
        uint64_t size = i == LARGE_CLASS ? UNKNOWN : size_of_class(i);
        add_group(report, (struct figure){"block_bytes", UNIT_BYTES, size}, &snapshot->classes[i]);
    }
    end_table(report);
}

static void add_chunks(struct report *report, const struct snapshot *snapshot)
{
    begin_table(report, "chunks");
    for (size_t i = 0; i < snapshot->chunk_count; i++) {
        const struct chunk_snapshot *chunk = &snapshot->chunks[i];
        const struct figure figures[] = {
            SIZE(chunk, pinned_bytes),       SIZE(chunk, reserved_bytes), SIZE(chunk, cached_bytes),
            SIZE(chunk, largest_free_bytes), TALLY(&chunk->tally),        END,
        };
        if (chunk->pinned_bytes > 0) /* a range may have no granule */
            add_row(report, figures);
    }
    end_table(report);
}

static pinpool_status compose(pinpool_pool *pool, const struct layout *layout, char **text)
{
    pinpool_stats stats;
    pinpool_status status = pinpool_get_stats(pool, &stats, sizeof stats);
    if (status != PINPOOL_OK)
        return status;
    struct snapshot *snapshot = pp_snapshot_take(pool);
    if (!snapshot)
        return FAIL_NO_METADATA();
    struct report report = {.layout = layout, .tick = current_tick()};
    const struct source *source = &pool->backing.source;
    layout->begin(&report.out, pinpool_version(), pp_source_in_use(source),
                  pp_source_reason(source));
    add_stats(&report, &stats);
    add_streams(&report, snapshot);
    add_holder(&report, "graphs", &snapshot->graphs);
    add_holder(&report, "failures", &snapshot->failures);
    add_groups(&report, snapshot);
    add_chunks(&report, snapshot);
    pp_buffer_print(&report.out, "%s", layout->ending);
    pp_snapshot_destroy(snapshot);
    if (report.out.failed) {
        free(report.out.text);
        return FAIL_NO_METADATA();
    }
    *text = report.out.text;
    return PINPOOL_OK;
}

pinpool_status pinpool_report(pinpool_pool *pool, pinpool_report_format format, char **text)
{
    if (!text)
        return FAIL(PINPOOL_ERR_INVALID, "%s: the place for the text is NULL", __func__);
    *text = NULL;
    pinpool_status status = pool_check(pool, __func__);
    if (status != PINPOOL_OK)
        return status;
    if (format != PINPOOL_REPORT_TEXT && format != PINPOOL_REPORT_JSON)
        return FAIL(PINPOOL_ERR_INVALID,
                    "%s: the format is %d; it accepts PINPOOL_REPORT_TEXT or PINPOOL_REPORT_JSON",
                    __func__, (int)format);
    return compose(pool, format == PINPOOL_REPORT_JSON ? &pp_json_layout : &pp_text_layout, text);
}
