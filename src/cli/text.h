/* Text for people: quantities with their units, and the characters of a name. */
#ifndef PINPOOL_CLI_TEXT_H
#define PINPOOL_CLI_TEXT_H

struct label {
    char text[32];
};

struct unit {
    const char *name;
    double size; /* in bytes, or in microseconds */
};

/* The largest unit that the quantity fills. */
struct unit size_unit(double bytes);
struct unit time_unit(double microseconds);
struct label label_in(struct unit unit, double quantity);
struct label size_label(double bytes);
struct label time_label(double microseconds);

enum { REPLACEMENT_CHARACTER = 0xfffd };

/* Steps over one character of UTF-8, or over one byte that is none and gives the replacement. */
unsigned next_character(const char **text);

#endif
