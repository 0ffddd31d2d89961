#include "json.h"

#include "text.h"

#include <inttypes.h>
#include <stdio.h>

static int depth;
static bool has_member;

static void print_quoted(const char *text)
{
    putchar('"');
    while (*text) {
        const char *start = text;
        unsigned code = next_character(&text);
        if (code == REPLACEMENT_CHARACTER || code < ' ' || code == '"' || code == '\\')
            printf("\\u%04x", code);
        else
            printf("%.*s", (int)(text - start), start);
    }
    putchar('"');
}

static void begin_value(const char *key)
{
    if (depth > 0)
        printf("%s\n%*s", has_member ? "," : "", 2 * depth, "");
    if (key)
        printf("\"%s\": ", key);
    has_member = true;
}

void emit_open(const char *key, char bracket)
{
    begin_value(key);
    putchar(bracket);
    depth++;
    has_member = false;
}

void emit_close(char bracket)
{
    depth--;
    if (has_member)
        printf("\n%*s", 2 * depth, "");
    printf("%c%s", bracket, depth == 0 ? "\n" : "");
    has_member = true;
}

void emit_string(const char *key, const char *text)
{
    begin_value(key);
    if (text)
        print_quoted(text);
    else
        printf("null");
}

void emit_count(const char *key, uint64_t value)
{
    begin_value(key);
    printf("%" PRIu64, value);
}

void emit_known_count(const char *key, int64_t value)
{
    if (value < 0)
        emit_string(key, NULL);
    else
        emit_count(key, (uint64_t)value);
}

void emit_known_real(const char *key, double value, int decimals)
{
    begin_value(key);
    if (value < 0)
        printf("null");
    else
        printf("%.*f", decimals, value);
}

void emit_bool(const char *key, bool value)
{
    begin_value(key);
    printf("%s", value ? "true" : "false");
}
