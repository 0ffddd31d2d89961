/* Writing one JSON document on standard output. In an array a key is NULL. */
#ifndef PINPOOL_CLI_JSON_H
#define PINPOOL_CLI_JSON_H

#include <stdbool.h>
#include <stdint.h>

/* bracket is { or [, and then } or ]. The outermost has no key. */
void json_open(const char *key, char bracket);
void json_close(char bracket);

/* text may be any bytes; those that are not UTF-8 become U+FFFD. NULL is null. */
void json_string(const char *key, const char *text);
void json_count(const char *key, uint64_t value);
void json_real(const char *key, double value, int decimals);
void json_bool(const char *key, bool value);
void json_null(const char *key);

#endif
