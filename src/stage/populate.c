#include "stage/populate.h"

#include "base/files.h"
#include "base/mappings.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23 /* Linux 5.14. Without it, the copy's own stores fault. */
#endif

#define MIN_POPULATED (512 * KIB)
#define ITEM_BYTES (256 * KIB)
/* After each of these, huge pages are given up if they were slow to come. */
#define ROUND_BYTES (256 * MIB)

struct range {
    uintptr_t start;
    uintptr_t end;
};

/* A part of one target. */
struct area {
    struct range pages;
    struct range huge;    /* the huge pages that lie wholly within; empty if they are not in use */
    struct range advised; /* the mapping to restore; empty if no advice was given */
};

enum { MAX_AREAS = 32 };

/* Areas that are faulted in together. */
struct round {
    struct area areas[MAX_AREAS];
    size_t count;
    size_t bytes;
    size_t most_items; /* of any one area */
};

static _Atomic int64_t small_pages_until;

static void advise(struct range range, int advice)
{
    if (range.start < range.end) /* NOLINTNEXTLINE(performance-no-int-to-ptr): for the kernel */
        (void)madvise((void *)range.start, range.end - range.start, advice);
}

/*
 * Items go round the areas, because threads in one page table wait for its lock. Threads that fault
 * one huge page together would each clear one, so its first item has it all.
 */
static void populate_item(void *context, size_t item)
{
    const struct round *round = context;
    const struct area *area = &round->areas[item % round->count];
    uintptr_t start = round_down(area->pages.start, ITEM_BYTES) + item / round->count * ITEM_BYTES;
    bool is_huge = area->huge.start <= start && start < area->huge.end;
    uintptr_t end = min_size(start + (is_huge ? GRANULE_BYTES : ITEM_BYTES), area->pages.end);
    if (!is_huge || start % GRANULE_BYTES == 0)
        advise((struct range){max_size(start, area->pages.start), end}, MADV_POPULATE_WRITE);
}

enum huge_pages { UNREAD, NEVER, ON_ADVICE, ALWAYS };

static void read_setting(char *line, void *setting)
{
    *(enum huge_pages *)setting =
        strstr(line, "[always]") ? ALWAYS : (strstr(line, "[madvise]") ? ON_ADVICE : NEVER);
}

static enum huge_pages systems_setting(void)
{
    static _Atomic(enum huge_pages) known;
    if (known == UNREAD) {
        enum huge_pages setting = NEVER;
        pp_read_lines(read_setting, &setting, "/sys/kernel/mm/transparent_hugepage/enabled");
        known = setting;
    }
    return known;
}

/* Advised mappings do not join their neighbours, and Linux allows a process 65,530 by default. */
static bool may_advise(void)
{
    static _Atomic unsigned times;
    if (pp_clock_now() < small_pages_until)
        return false;
    if (++times % 2048 != 0 || pp_mappings_count() < 16384)
        return true;
    times--;
    small_pages_until = pp_clock_now() + 60 * SECOND;
    return false;
}

/*
 * Advice outlasts the copy. It would make later, sparse use of the memory take whole huge pages,
 * and it splits the mapping, which mremap then refuses. None takes it back, so afterwards the whole
 * mapping gets the opposite advice: under this setting it faults as before, and its parts join.
 * This may shorten the area, to the mapping's end.
 */
static void ask_for_huge_pages(struct area *area)
{
    struct range *pages = &area->pages;
    struct range huge = {round_up(pages->start + 1, GRANULE_BYTES),
                         round_down(pages->end, GRANULE_BYTES)};
    if (systems_setting() == ALWAYS)
        area->huge = (struct range){round_up(pages->start, GRANULE_BYTES), huge.end};
    if (systems_setting() != ON_ADVICE || huge.start >= huge.end || !may_advise())
        return;
    struct mapped_range mapping = pp_mappings_find(pages->start);
    pages->end = mapping.end ? min_size(pages->end, mapping.end) : pages->end;
    huge.end = round_down(pages->end, GRANULE_BYTES);
    if (!mapping.is_anonymous || huge.start >= huge.end)
        return;
    /* Parts join only if the mapping had a page before it was split. */
    advise((struct range){pages->start, pages->start + 1}, MADV_POPULATE_WRITE);
    advise(huge, MADV_HUGEPAGE);
    area->huge = huge;
    if (pp_mappings_find(huge.start).start != huge.start)
        return; /* it was not split, so the program has given that advice itself */
    /* Address space that is reserved behind the mapping may become part of it later. */
    struct mapped_range next = pp_mappings_find(mapping.end);
    area->advised = (struct range){mapping.start,
                                   next.is_anonymous && !next.is_readable ? next.end : mapping.end};
}

/* Gives how far the area goes. */
static uintptr_t add_area(struct round *round, struct range pages)
{
    struct area *area = &round->areas[round->count++];
    *area = (struct area){.pages = pages};
    ask_for_huge_pages(area);
    pages = area->pages;
    round->bytes += pages.end - pages.start;
    round->most_items =
        max_size(round->most_items, (pages.end - 1) / ITEM_BYTES - pages.start / ITEM_BYTES + 1);
    return pages.end;
}

/* Leaves the round empty. */
static void run_round(struct round *round, struct thread_pool *threads, unsigned helpers)
{
    int64_t started = pp_clock_now();
    struct job *job = pp_job_begin(threads, populate_item, round, helpers);
    if (job)
        pp_job_run(job, round->count * round->most_items);
    int64_t taken = pp_clock_now() - started;
    /* On a fragmented host the kernel compacts memory first. Small pages take 1 ns a byte at most.
     */
    bool was_slow = (size_t)taken > 2 * round->bytes + 4 * MILLISECOND;
    for (const struct area *area = round->areas; area < round->areas + round->count; area++) {
        advise(area->advised, MADV_NOHUGEPAGE);
        if (was_slow && area->huge.end > 0)
            small_pages_until = started + 16 * taken;
    }
    round->count = round->bytes = round->most_items = 0;
}

static bool is_fresh(const struct piece *piece, size_t page)
{
    char *middle = piece->host + piece->size / 2;
    return piece->size >= MIN_POPULATED &&
           pp_mappings_resident_bytes(middle + padding_to(middle, page), page, page) == 0;
}

void pp_populate(struct thread_pool *threads, unsigned helpers, const struct pieces *pieces)
{
    struct round round = {0};
    size_t page = (size_t)getpagesize();
    for (const struct piece *piece = pieces->items; piece < pieces->items + pieces->count;
         piece++) {
        uintptr_t start = round_down((uintptr_t)piece->host, page);
        uintptr_t end =
            is_fresh(piece, page) ? round_up((uintptr_t)piece->host + piece->size, page) : 0;
        while (start < end) {
            uintptr_t limit = round_down(start, GRANULE_BYTES) + ROUND_BYTES;
            start = add_area(&round, (struct range){start, min_size(limit, end)});
            if (start == limit || round.count == MAX_AREAS || round.bytes >= ROUND_BYTES)
                run_round(&round, threads, helpers);
        }
    }
    if (round.count > 0)
        run_round(&round, threads, helpers);
}
