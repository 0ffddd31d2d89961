/* The report as JSON, with a line for each record or row. */
#include "base/json.h"
#include "report/layout.h"

static struct json json_in(struct buffer *out)
{
    return (struct json){out, " "};
}

static struct json new_line(struct buffer *out, int indent)
{
    pp_json_line(json_in(out), indent);
    return json_in(out);
}

static void print_object(struct json json, const char *name, const struct figure *figures)
{
    pp_json_open(json, name, '{');
    for (const struct figure *figure = figures; figure->key; figure++) {
        if (figure->value == UNKNOWN)
            pp_json_null(json, figure->key);
        else if (figure->unit == UNIT_MILLISECONDS)
            pp_json_thousandths(json, figure->key, figure->value);
        else if (figure->unit == UNIT_ADDRESS)
            pp_json_address(json, figure->key, figure->value);
        else
            pp_json_number(json, figure->key, figure->value);
    }
    pp_json_close(json, '}');
}

static void json_begin(struct buffer *out, const char *version, const char *source,
                       const char *reason)
{
    pp_json_open(json_in(out), NULL, '{');
    pp_json_text(new_line(out, 2), "version", version);
    pp_json_text(new_line(out, 2), "source", source);
    if (reason)
        pp_json_text(new_line(out, 2), "source_reason", reason);
}

static void json_record(struct buffer *out, const char *name, const struct figure *figures)
{
    print_object(new_line(out, 2), name, figures);
}

static void json_begin_table(struct buffer *out, const char *name)
{
    pp_json_open(new_line(out, 2), name, '[');
}

static void json_row(struct buffer *out, const struct figure *figures, bool is_first)
{
    (void)is_first;
    print_object(new_line(out, 4), NULL, figures);
}

static void json_end_table(struct buffer *out, bool is_empty)
{
    if (!is_empty)
        pp_buffer_print(out, "\n  ");
    pp_json_close(json_in(out), ']');
}

const struct layout pp_json_layout = {json_begin, json_record,    json_begin_table,
                                      json_row,   json_end_table, "\n}\n"};
