#include "text.h"

#include <locale.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <wchar.h>

static struct unit largest_filled(const struct unit *unit, double quantity)
{
    while (unit[1].name && quantity >= unit[1].size)
        unit++;
    return *unit;
}

struct unit size_unit(double bytes)
{
    static const struct unit units[] = {
        {"bytes", 1},    {"KiB", 0x1p10}, {"MiB", 0x1p20}, {"GiB", 0x1p30},
        {"TiB", 0x1p40}, {"PiB", 0x1p50}, {"EiB", 0x1p60}, {NULL, 0},
    };
    return largest_filled(units, bytes);
}

struct unit time_unit(double microseconds)
{
    static const struct unit units[] = {
        {"\u00b5s", 1}, {"ms", 1e3}, {"s", 1e6}, {"min", 60e6}, {"h", 3600e6}, {NULL, 0},
    };
    return largest_filled(units, microseconds);
}

struct label label_in(struct unit unit, double quantity)
{
    struct label label;
    (void)snprintf(label.text, sizeof label.text, "%.4g %s", quantity / unit.size, unit.name);
    return label;
}

struct label size_label(double bytes)
{
    return label_in(size_unit(bytes), bytes);
}

struct label time_label(double microseconds)
{
    return label_in(time_unit(microseconds), microseconds);
}

unsigned next_character(const char **text)
{
    locale_t utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", (locale_t)0);
    locale_t before = uselocale(utf8);
    wchar_t code;
    size_t length = mbrtowc(&code, *text, strnlen(*text, 4), &(mbstate_t){0});
    uselocale(before);
    if (utf8)
        freelocale(utf8);
    bool valid = length <= 4 && code <= 0x10ffff;
    *text += valid ? length : 1;
    return valid ? (unsigned)code : REPLACEMENT_CHARACTER;
}
