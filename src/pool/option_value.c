#include "pool/option_value.h"

#include "base/util.h"

#include <string.h>

__extension__ typedef unsigned __int128 wide;

/* The number is (whole + fraction / scale). */
struct decimal {
    uint64_t whole;
    uint64_t fraction;
    uint64_t scale;
};

static bool is_blank(char c)
{
    return c == ' ' || c == '\t';
}

static int lower(char c)
{
    return c >= 'A' && c <= 'Z' ? c - 'A' + 'a' : c;
}

static bool starts_with_digit(const struct text *text)
{
    return text->start < text->end && *text->start >= '0' && *text->start <= '9';
}

struct text pp_text_trim(struct text text)
{
    while (text.start < text.end && is_blank(*text.start))
        text.start++;
    while (text.start < text.end && is_blank(text.end[-1]))
        text.end--;
    return text;
}

bool pp_text_equals(struct text text, const char *word)
{
    while (text.start < text.end && lower(*text.start) == *word) {
        text.start++;
        word++;
    }
    return text.start == text.end && *word == '\0';
}

/* Moves text past the number. */
static bool read_decimal(struct text *text, struct decimal *number)
{
    *number = (struct decimal){.scale = 1};
    const char *first = text->start;
    for (; starts_with_digit(text); text->start++) {
        number->whole = number->whole * 10 + (uint64_t)(*text->start - '0');
        if (number->whole > MAX_OPTION_SIZE)
            return false;
    }
    if (text->start == text->end || *text->start != '.')
        return text->start > first;
    for (text->start++; starts_with_digit(text); text->start++) {
        if (number->scale <= MAX_OPTION_SIZE) {
            number->fraction = number->fraction * 10 + (uint64_t)(*text->start - '0');
            number->scale *= 10;
        }
    }
    return number->scale > 1;
}

static wide times(const struct decimal *number, size_t unit)
{
    return (wide)number->whole * unit + (wide)number->fraction * unit / number->scale;
}

/* 0 if text is not K, M, G or T with an optional B or iB. */
static size_t unit_of(struct text text)
{
    static const char prefixes[] = "kmgt";
    const char *prefix = strchr(prefixes, lower(*text.start++));
    if (prefix &&
        (text.start == text.end || pp_text_equals(text, "b") || pp_text_equals(text, "ib")))
        return KIB << (10 * (prefix - prefixes));
    return 0;
}

bool pp_parse_size(struct text text, size_t hundred_percent, size_t *size)
{
    struct decimal number;
    if (!read_decimal(&text, &number))
        return false;
    text = pp_text_trim(text);
    if (text.start == text.end || pp_text_equals(text, "b")) {
        *size = number.whole;
        return number.scale == 1;
    }
    if (pp_text_equals(text, "%")) {
        *size = (size_t)(times(&number, hundred_percent) / 100);
        return number.whole + (number.fraction > 0) <= 100;
    }
    size_t unit = unit_of(text);
    wide bytes = times(&number, unit);
    *size = (size_t)bytes;
    return unit != 0 && bytes <= MAX_OPTION_SIZE;
}

bool pp_parse_count(struct text text, unsigned most, unsigned *count)
{
    struct decimal number;
    bool read = read_decimal(&text, &number);
    *count = (unsigned)number.whole;
    return read && text.start == text.end && number.scale == 1 && number.whole <= most;
}

bool pp_parse_time(struct text text, int64_t *milliseconds)
{
    static const struct {
        const char *name;
        size_t milliseconds;
    } units[] = {{"ms", 1}, {"s", 1000}, {"min", 60000}, {"h", 3600000}};
    struct decimal number;
    if (!read_decimal(&text, &number))
        return false;
    text = pp_text_trim(text);
    for (size_t i = 0; i < ARRAY_LENGTH(units); i++) {
        wide total = times(&number, units[i].milliseconds);
        *milliseconds = (int64_t)total;
        if (pp_text_equals(text, units[i].name))
            return total <= MAX_OPTION_SIZE;
    }
    return text.start == text.end && number.whole + number.fraction == 0; /* 0 needs no unit */
}

bool pp_parse_switch(struct text text, bool *on)
{
    static const char *const words[] = {"off", "on", "false", "true", "no", "yes", "0", "1"};
    for (size_t i = 0; i < ARRAY_LENGTH(words); i++) {
        if (pp_text_equals(text, words[i])) {
            *on = i % 2 == 1;
            return true;
        }
    }
    return false;
}
