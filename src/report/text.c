/* The report for people. A label is the JSON's key, less its unit. */
#include "report/layout.h"

#include "base/error.h"

#include <inttypes.h>
#include <stdio.h>

struct word {
    char text[32];
};

static struct word label_of(const char *key, enum unit unit)
{
    struct word label;
    (void)snprintf(label.text, sizeof label.text, "%s", key);
    if (unit == UNIT_BYTES || unit == UNIT_MILLISECONDS)
        *strrchr(label.text, '_') = '\0';
    for (char *at = label.text; (at = strchr(at, '_'));)
        *at = ' ';
    return label;
}

static struct word value_of(const struct figure *figure)
{
    struct word word = {"-"};
    uint64_t value = figure->value;
    if (value == UNKNOWN)
        return word;
    if (figure->unit == UNIT_BYTES && value > 0)
        (void)snprintf(word.text, sizeof word.text, "%s", BYTES(value));
    else if (figure->unit == UNIT_MILLISECONDS)
        (void)snprintf(word.text, sizeof word.text, "%" PRIu64 ".%03" PRIu64 " s", value / 1000,
                       value % 1000);
    else if (figure->unit == UNIT_ADDRESS)
        (void)snprintf(word.text, sizeof word.text, "0x%" PRIx64, value);
    else
        (void)snprintf(word.text, sizeof word.text, "%" PRIu64, value);
    return word;
}

static int column_width(const struct figure *figure)
{
    static const size_t widths[] = {
        [UNIT_COUNT] = 6, [UNIT_BYTES] = 10, [UNIT_MILLISECONDS] = 10, [UNIT_ADDRESS] = 14};
    return (int)max_size(widths[figure->unit], strlen(label_of(figure->key, figure->unit).text));
}

static void text_begin(struct buffer *out, const char *version, const char *source,
                       const char *reason)
{
    pp_buffer_print(out, "pinpool %s, source=%s%s%s\n", version, source, reason ? ", since " : "",
                    reason ? reason : "");
}

static void print_title(struct buffer *out, const char *name)
{
    pp_buffer_print(out, "\n%s\n", label_of(name, UNIT_COUNT).text);
}

static void text_record(struct buffer *out, const char *name, const struct figure *figures)
{
    print_title(out, name);
    for (const struct figure *figure = figures; figure->key; figure++)
        pp_buffer_print(out, "  %-18s %12s\n", label_of(figure->key, figure->unit).text,
                        value_of(figure).text);
}

static void text_row(struct buffer *out, const struct figure *figures, bool is_first)
{
    for (const struct figure *figure = figures; is_first && figure->key; figure++)
        pp_buffer_print(out, "  %*s%s", column_width(figure),
                        label_of(figure->key, figure->unit).text, figure[1].key ? "" : "\n");
    for (const struct figure *figure = figures; figure->key; figure++)
        pp_buffer_print(out, "  %*s", column_width(figure), value_of(figure).text);
    pp_buffer_print(out, "\n");
}

static void text_end_table(struct buffer *out, bool is_empty)
{
    if (is_empty)
        pp_buffer_print(out, "  none\n");
}

const struct layout pp_text_layout = {text_begin, text_record,    print_title,
                                      text_row,   text_end_table, ""};
