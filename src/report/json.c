/* The report as JSON, with a line for each record or row. */
#include "report/layout.h"

#include <inttypes.h>

static void print_value(struct buffer *out, const struct figure *figure)
{
    uint64_t value = figure->value;
    if (value == UNKNOWN)
        pp_buffer_print(out, "null");
    else if (figure->unit == UNIT_MILLISECONDS)
        pp_buffer_print(out, "%" PRIu64 ".%03" PRIu64, value / 1000, value % 1000);
    else if (figure->unit == UNIT_ADDRESS) /* a string, because some readers round large numbers */
        pp_buffer_print(out, "\"0x%" PRIx64 "\"", value);
    else
        pp_buffer_print(out, "%" PRIu64, value);
}

static void print_object(struct buffer *out, const struct figure *figures)
{
    for (const struct figure *figure = figures; figure->key; figure++) {
        pp_buffer_print(out, "%s\"%s\": ", figure == figures ? "{" : ", ", figure->key);
        print_value(out, figure);
    }
    pp_buffer_print(out, "}");
}

static void json_begin(struct buffer *out, const char *version, const char *source)
{
    pp_buffer_print(out, "{\n  \"version\": \"%s\",\n  \"source\": \"%s\"", version, source);
}

static void json_record(struct buffer *out, const char *name, const struct figure *figures)
{
    pp_buffer_print(out, ",\n  \"%s\": ", name);
    print_object(out, figures);
}

static void json_begin_table(struct buffer *out, const char *name)
{
    pp_buffer_print(out, ",\n  \"%s\": [", name);
}

static void json_row(struct buffer *out, const struct figure *figures, bool is_first)
{
    pp_buffer_print(out, "%s\n    ", is_first ? "" : ",");
    print_object(out, figures);
}

static void json_end_table(struct buffer *out, bool is_empty)
{
    pp_buffer_print(out, "%s]", is_empty ? "" : "\n  ");
}

const struct layout pp_json_layout = {json_begin, json_record,    json_begin_table,
                                      json_row,   json_end_table, "\n}\n"};
