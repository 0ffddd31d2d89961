/*
 * Writing one JSON document on standard output. In an array a key is NULL.
 * No name here starts with json_: it would take the place of Jansson's function of that name.
 */
#ifndef PINPOOL_CLI_JSON_H
#define PINPOOL_CLI_JSON_H

#include <stdbool.h>
#include <stdint.h>

/* bracket is { or [, and then } or ]. The outermost has no key. */
void emit_open(const char *key, char bracket);
void emit_close(char bracket);

/* text may be any bytes; those that are not UTF-8 become U+FFFD. NULL is null. */
void emit_string(const char *key, const char *text);
void emit_bool(const char *key, bool value);
void emit_count(const char *key, uint64_t value);
/* Below 0 a value is not known, and these give null. */
void emit_known_count(const char *key, int64_t value);
void emit_known_real(const char *key, double value, int decimals);

#endif
