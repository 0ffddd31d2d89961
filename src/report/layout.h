/* How a report's figures are set out. Both formats are given the same figures in the same order. */
#ifndef PINPOOL_REPORT_LAYOUT_H
#define PINPOOL_REPORT_LAYOUT_H

#include "base/buffer.h"

#define UNKNOWN UINT64_MAX

enum unit { UNIT_COUNT, UNIT_BYTES, UNIT_MILLISECONDS, UNIT_ADDRESS };

struct figure {
    const char *key; /* as in the JSON. A row ends at a figure that has none */
    enum unit unit;
    uint64_t value; /* or UNKNOWN */
};

/* No text here is the user's, so none needs escaping. */
struct layout {
    /* reason is why the pool chose the source, or NULL. */
    void (*begin)(struct buffer *out, const char *version, const char *source, const char *reason);
    void (*record)(struct buffer *out, const char *name, const struct figure *figures);
    void (*begin_table)(struct buffer *out, const char *name);
    void (*row)(struct buffer *out, const struct figure *figures, bool is_first);
    void (*end_table)(struct buffer *out, bool is_empty);
    const char *ending;
};

extern const struct layout pp_text_layout;
extern const struct layout pp_json_layout;

#endif
