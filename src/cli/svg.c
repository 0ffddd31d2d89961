#include "svg.h"

#include "text.h"

#include <stdarg.h>
#include <string.h>

/* In pixels. */
enum {
    MARGIN = 20,
    LEFT = 84,
    RIGHT = LEFT + COLUMNS,
    WIDTH = RIGHT + 32,
    TOP = 104,
    BOTTOM = TOP + 260,
    ROW = 18,
    LANES = BOTTOM + 10,
};

static const char *const names[KINDS] = {"live", "pending", "held",  "cached", "pinned",
                                         "wait", "pin",     "unpin", "limit"};

/* It has its own background, since a page's theme need not be the one that the browser reports. */
static const char style[] =
    "text{font:12px system-ui,'Segoe UI',Helvetica,Arial,sans-serif;fill:#1f2328}\n"
    ".title{font-size:15px;font-weight:600}.faint{fill:#59636e}\n"
    ".paper{fill:#fff;stroke:#d1d9e0}.grid{stroke:#818b98;stroke-opacity:.25}\n"
    ".lane{fill:#818b98;fill-opacity:.1}\n"
    ".live{fill:#2f7ed8}.pending{fill:#f0a030}.held{fill:#b566c9}.cached{fill:#cfe5d8}\n"
    ".pinned{fill:none;stroke:#1f2328;stroke-width:1.5}\n"
    ".budget{stroke:#e5484d;stroke-width:1.5;stroke-dasharray:6 4}\n"
    ".wait{fill:#e5484d}.pin{fill:#2a9d6f}.unpin{fill:#8b6fd6}.limit{fill:#818b98}\n"
    "@media(prefers-color-scheme:dark){text{fill:#f0f6fc}.faint{fill:#9198a1}\n"
    ".paper{fill:#0d1117;stroke:#3d444d}.cached{fill:#25423a}.pinned{stroke:#f0f6fc}}\n";

struct canvas {
    FILE *file;
    const struct trace *trace;
    const struct chart *chart;
    bool shows_budget;
    double ceiling;  /* the bytes at TOP */
    enum kind lanes; /* one past the last kind that has a lane */
    int lanes_end;
};

__attribute__((format(printf, 2, 3))) static void put(const struct canvas *canvas,
                                                      const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    (void)vfprintf(canvas->file, format, arguments);
    va_end(arguments);
}

/* XML has no way to write most control characters, or the last two of the first plane. */
static void put_escaped(const struct canvas *canvas, const char *text)
{
    for (int room = 64; *text && room > 0; room--) {
        unsigned code = next_character(&text);
        if (code < ' ' || code == 0xfffe || code == 0xffff)
            code = REPLACEMENT_CHARACTER;
        put(canvas, code > '~' || strchr("<>&", (int)code) ? "&#%u;" : "%c", code);
    }
    if (*text)
        put(canvas, "&#8230;");
}

static double y_of(const struct canvas *canvas, double bytes)
{
    return BOTTOM - bytes / canvas->ceiling * (BOTTOM - TOP);
}

static void draw_heading(const struct canvas *canvas, const char *title)
{
    const struct trace *trace = canvas->trace;
    put(canvas, "<text class='title' x='%d' y='28'>", MARGIN);
    put_escaped(canvas, title);
    put(canvas, "</text>\n<text class='faint' x='%d' y='46'>Bytes, stacked. ", MARGIN);
    if (*trace->source) {
        put(canvas, "Source ");
        put_escaped(canvas, trace->source);
        put(canvas, ". ");
    }
    if (trace->budget > 0)
        put(canvas, "Budget %s. ", size_label(trace->budget).text);
    if (trace->count == 0)
        put(canvas, "Nothing was recorded. ");
    if (trace->cut_short)
        put(canvas, "The trace is cut short. ");
    if (canvas->chart->counts[LIMIT] > 0)
        put(canvas, "At each limit, the trace was thinned or stopped.");
    put(canvas, "</text>\n");
}

static void draw_key(const struct canvas *canvas, int x, const char *name, bool is_line,
                     const char *prefix, double bytes)
{
    put(canvas, "<path class='%s' d='M%d %s'/>", name, x, is_line ? "70h16" : "64h16v12h-16z");
    put(canvas, "<text x='%d' y='74'>%s</text>", x + 22, name);
    put(canvas, "<text class='faint' x='%d' y='89'>%s%s</text>\n", x + 22, prefix,
        size_label(bytes).text);
}

static bool is_shown(const struct canvas *canvas, enum kind counter)
{
    return counter != HELD || canvas->chart->peaks[HELD] > 0;
}

static void draw_legend(const struct canvas *canvas)
{
    int x = LEFT;
    for (enum kind kind = 0; kind <= PINNED; kind++) {
        if (!is_shown(canvas, kind))
            continue;
        draw_key(canvas, x, names[kind], kind == PINNED, "peak ", canvas->chart->peaks[kind]);
        x += COLUMNS / (COUNTERS + 1) + 6;
    }
    if (canvas->shows_budget)
        draw_key(canvas, x, "budget", true, "", canvas->trace->budget);
}

static void draw_size_axis(const struct canvas *canvas)
{
    double step = 1;
    while (canvas->ceiling / step > 7)
        step *= 2;
    struct unit unit = size_unit(canvas->ceiling / 2);
    for (int i = 0; i * step <= canvas->ceiling; i++) {
        double y = y_of(canvas, i * step);
        put(canvas, "<path class='grid' d='M%d %.1fH%d'/>", LEFT, y, RIGHT);
        put(canvas, "<text class='faint' x='%d' y='%.1f' text-anchor='end'>%s</text>\n", LEFT - 8,
            y + 4, i ? label_in(unit, i * step).text : "0");
    }
}

static void draw_time_axis(const struct canvas *canvas)
{
    double span = canvas->chart->span;
    struct unit unit = time_unit(span / 3);
    double step = unit.size / 10;
    for (int i = 0; span / step > 9; i++)
        step *= i % 3 == 1 ? 2.5 : 2; /* 1, 2, 5, 10 */
    for (int i = 0; i * step <= span; i++) {
        double x = LEFT + i * step / span * COLUMNS;
        put(canvas, "<path class='grid' d='M%.1f %dV%d'/>", x, TOP, canvas->lanes_end);
        put(canvas, "<text class='faint' x='%.1f' y='%d' text-anchor='middle'>%s</text>\n", x,
            canvas->lanes_end + 15, i ? label_in(unit, i * step).text : "0");
    }
}

/* A band is filled down to the axis, and the bands below it are then painted over it. */
static void draw_counter(const struct canvas *canvas, enum kind kind)
{
    const double *tops = canvas->chart->tops[kind];
    put(canvas, "<path id='%s' class='%s' d='M%d %.1f", names[kind], names[kind], LEFT,
        y_of(canvas, tops[0]));
    for (int column = 1; column < COLUMNS; column++)
        if (tops[column] != tops[column - 1])
            put(canvas, "H%dV%.1f", LEFT + column, y_of(canvas, tops[column]));
    put(canvas, "H%d", RIGHT);
    if (kind != PINNED)
        put(canvas, "V%dH%dz", BOTTOM, LEFT);
    put(canvas, "'/>\n");
}

static void draw_lane(const struct canvas *canvas, enum kind kind)
{
    const bool *marked = canvas->chart->marked[kind];
    int y = LANES + (int)(kind - WAIT) * ROW;
    put(canvas, "<text x='%d' y='%d' text-anchor='end'>%s</text>", LEFT - 8, y + 10, names[kind]);
    put(canvas, "<path class='lane' d='M%d %dH%dv12H%dz'/>\n", LEFT, y, RIGHT, LEFT);
    put(canvas, "<path id='%s' class='%s' d='", names[kind], names[kind]);
    for (int column = 0; column < COLUMNS; column++) {
        int first = column;
        while (column < COLUMNS && marked[column])
            column++;
        int width = column - first == 1 ? 2 : column - first; /* one pixel is easy to miss */
        if (width > 0)
            put(canvas, "M%d %dh%dv12h-%dz", LEFT + first, y, width, width);
    }
    put(canvas, "'/>\n");
}

static void draw_totals(const struct canvas *canvas)
{
    static const char *const nouns[] = {
        [WAIT] = "wait", [PIN] = "pin call", [UNPIN] = "unpin call"};
    int y = canvas->lanes_end + 40;
    for (enum kind kind = WAIT; kind <= UNPIN; kind++) {
        double count = canvas->chart->counts[kind];
        int x = LEFT + (int)(kind - WAIT) * (COLUMNS / 3 + 12);
        put(canvas, "<path class='%s' d='M%d %dh16v12h-16z'/>", names[kind], x, y - 10);
        put(canvas, "<text x='%d' y='%d'>%.10g %s%s", x + 22, y, count, nouns[kind],
            count == 1 ? "" : "s");
        if (count > 0)
            put(canvas, canvas->chart->omits[kind] ? ", at least %s" : ", %s in all",
                time_label(canvas->chart->durations[kind]).text);
        put(canvas, "</text>\n");
    }
}

static struct canvas lay_out(FILE *file, const struct trace *trace, const struct chart *chart)
{
    struct canvas canvas = {.file = file, .trace = trace, .chart = chart};
    /* A distant budget would flatten everything else. */
    canvas.shows_budget = trace->budget > 0 && trace->budget <= 2 * chart->highest;
    double highest =
        canvas.shows_budget && trace->budget > chart->highest ? trace->budget : chart->highest;
    canvas.ceiling = 1.05 * (highest < 1 ? 0x1p20 : highest);
    canvas.lanes = chart->counts[LIMIT] > 0 ? KINDS : LIMIT;
    canvas.lanes_end = LANES + (int)(canvas.lanes - WAIT) * ROW - 2;
    return canvas;
}

void svg_write(FILE *file, const char *title, const struct trace *trace, const struct chart *chart)
{
    const struct canvas canvas = lay_out(file, trace, chart);
    int height = canvas.lanes_end + 56;
    put(&canvas,
        "<svg xmlns='http://www.w3.org/2000/svg' width='%d' height='%d' viewBox='0 0 %d %d' "
        "role='img'>\n<title>A pool's memory over time</title>\n<style>\n%s</style>\n",
        WIDTH, height, WIDTH, height, style);
    put(&canvas, "<rect class='paper' x='.5' y='.5' width='%d' height='%d' rx='6'/>\n", WIDTH - 1,
        height - 1);
    draw_heading(&canvas, title);
    draw_legend(&canvas);
    for (int kind = CACHED; kind >= LIVE; kind--)
        if (is_shown(&canvas, (enum kind)kind))
            draw_counter(&canvas, (enum kind)kind);
    draw_size_axis(&canvas);
    draw_time_axis(&canvas);
    draw_counter(&canvas, PINNED);
    if (canvas.shows_budget)
        put(&canvas, "<path id='budget' class='budget' d='M%d %.1fH%d'/>\n", LEFT,
            y_of(&canvas, trace->budget), RIGHT);
    for (enum kind kind = WAIT; kind < canvas.lanes; kind++)
        draw_lane(&canvas, kind);
    draw_totals(&canvas);
    put(&canvas, "</svg>\n");
}
