#include "json.h"

#include <inttypes.h>
#include <locale.h>
#include <stdio.h>
#include <string.h>
#include <wchar.h>

static int depth;
static bool has_member;

static void print_quoted(const char *text)
{
    locale_t utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", (locale_t)0);
    locale_t before = uselocale(utf8);
    putchar('"');
    while (*text) {
        wchar_t code;
        size_t length = mbrtowc(&code, text, strlen(text), &(mbstate_t){0});
        bool valid = length <= 4 && code <= 0x10ffff;
        if (!valid || code < ' ' || code == '"' || code == '\\')
            printf("\\u%04x", valid ? (unsigned)code : 0xfffdU);
        else
            printf("%.*s", (int)length, text);
        text += valid ? length : 1;
    }
    putchar('"');
    uselocale(before);
    if (utf8)
        freelocale(utf8);
}

static void begin_value(const char *key)
{
    if (depth > 0)
        printf("%s\n%*s", has_member ? "," : "", 2 * depth, "");
    if (key)
        printf("\"%s\": ", key);
    has_member = true;
}

void json_open(const char *key, char bracket)
{
    begin_value(key);
    putchar(bracket);
    depth++;
    has_member = false;
}

void json_close(char bracket)
{
    depth--;
    if (has_member)
        printf("\n%*s", 2 * depth, "");
    printf("%c%s", bracket, depth == 0 ? "\n" : "");
    has_member = true;
}

void json_string(const char *key, const char *text)
{
    begin_value(key);
    if (text)
        print_quoted(text);
    else
        printf("null");
}

void json_count(const char *key, uint64_t value)
{
    begin_value(key);
    printf("%" PRIu64, value);
}

void json_real(const char *key, double value, int decimals)
{
    begin_value(key);
    printf("%.*f", decimals, value);
}

void json_bool(const char *key, bool value)
{
    begin_value(key);
    printf("%s", value ? "true" : "false");
}

void json_null(const char *key)
{
    json_string(key, NULL);
}
