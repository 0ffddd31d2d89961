#include "elements.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

struct scanner {
    int descriptor;
    unsigned char buffer[1 << 16];
    size_t at;
    size_t size;
    bool ended;
    int error;
    element_visitor *visit;
    void *context;
    struct ending ending;
};

static int peek(struct scanner *scanner)
{
    if (scanner->at == scanner->size && !scanner->ended) {
        ssize_t count =
            TEMP_FAILURE_RETRY(read(scanner->descriptor, scanner->buffer, sizeof scanner->buffer));
        scanner->error = count < 0 ? errno : 0;
        scanner->ended = count <= 0;
        scanner->at = 0;
        scanner->size = scanner->ended ? 0 : (size_t)count;
    }
    return scanner->ended ? EOF : scanner->buffer[scanner->at];
}

static int take(struct scanner *scanner)
{
    int byte = peek(scanner);
    scanner->at += byte != EOF;
    scanner->ending.line += byte == '\n';
    return byte;
}

static int peek_past_blanks(struct scanner *scanner)
{
    while (peek(scanner) > 0 && strchr(" \t\r\n", peek(scanner)))
        (void)take(scanner);
    return peek(scanner);
}

static bool accept(struct scanner *scanner, int byte)
{
    return peek_past_blanks(scanner) == byte && take(scanner) == byte;
}

/* What is wrong only because the input has ended is a cut, and no damage. */
static bool fail(struct scanner *scanner, const char *reason)
{
    scanner->ending.how = scanner->ended ? CUT_SHORT : MALFORMED;
    (void)snprintf(scanner->ending.reason, sizeof scanner->ending.reason, "%s", reason);
    /* Jansson quotes the input, which is not to drive the terminal. */
    for (char *at = scanner->ending.reason; *at; at++)
        if (*at < ' ' || *at > '~')
            *at = '?';
    return false;
}

/* A byte at a time, since Jansson would drop what it had read beyond the value. */
static size_t feed(void *to, size_t size, void *scanner)
{
    (void)size;
    int byte = take(scanner);
    *(unsigned char *)to = (unsigned char)byte;
    return byte != EOF;
}

static json_t *load(struct scanner *scanner)
{
    const size_t flags =
        JSON_DISABLE_EOF_CHECK | JSON_DECODE_ANY | JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL;
    json_error_t error;
    json_t *value = json_load_callback(feed, scanner, flags, &error);
    bool delimited = json_is_object(value) || json_is_array(value) || json_is_string(value);
    /* It took one byte more to find a number's or a word's end, or a line that breaks a value. */
    if (!delimited && scanner->at > 0)
        scanner->ending.line -= scanner->buffer[--scanner->at] == '\n';
    if (!value)
        (void)fail(scanner, error.text);
    return value;
}

/* After the [. The format allows a comma after the last element. */
static bool scan_array(struct scanner *scanner)
{
    while (!accept(scanner, ']')) {
        if (peek(scanner) != '{')
            return fail(scanner, "an event was expected");
        uint64_t line = scanner->ending.line;
        json_t *element = load(scanner);
        if (!element)
            return false;
        bool go_on = scanner->visit(element, line, scanner->context);
        json_decref(element);
        if (!go_on) {
            scanner->ending.how = STOPPED;
            return false;
        }
        if (!accept(scanner, ',') && peek(scanner) != ']')
            return fail(scanner, "a comma was expected");
    }
    return true;
}

static bool scan_member(struct scanner *scanner)
{
    if (peek(scanner) != '"')
        return fail(scanner, "a key was expected");
    json_t *key = load(scanner);
    if (!key)
        return false;
    bool has_events = strcmp(json_string_value(key), "traceEvents") == 0;
    json_decref(key);
    if (!accept(scanner, ':'))
        return fail(scanner, "a colon was expected");
    if (has_events && accept(scanner, '['))
        return scan_array(scanner);
    json_t *value = load(scanner);
    bool loaded = value != NULL;
    json_decref(value);
    return loaded;
}

/* After the {. */
static bool scan_object(struct scanner *scanner)
{
    while (!accept(scanner, '}')) {
        if (!scan_member(scanner))
            return false;
        if (!accept(scanner, ',') && peek(scanner) != '}')
            return fail(scanner, "a comma was expected");
    }
    return true;
}

static bool scan_document(struct scanner *scanner)
{
    for (const char *mark = "\xef\xbb\xbf"; *mark && peek(scanner) == (unsigned char)*mark; mark++)
        (void)take(scanner);
    if (accept(scanner, '['))
        return scan_array(scanner);
    if (accept(scanner, '{'))
        return scan_object(scanner);
    switch (peek(scanner)) {
    case EOF:
        scanner->ending.how = EMPTY;
        return false;
    case 0x1f:
        return fail(scanner, "if it is compressed, pipe it through zcat");
    case 0xfe:
    case 0xff:
        return fail(scanner, "if it is in UTF-16, save it as UTF-8");
    default:
        return fail(scanner, "a JSON array was expected");
    }
}

struct ending elements_visit(int descriptor, element_visitor *visit, void *context)
{
    struct scanner scanner = {
        .descriptor = descriptor, .visit = visit, .context = context, .ending.line = 1};
    if (scan_document(&scanner) && peek_past_blanks(&scanner) != EOF)
        (void)fail(&scanner, "there is more after the end");
    if (scanner.error) {
        (void)fail(&scanner, strerror(scanner.error));
        scanner.ending.how = UNREADABLE;
    }
    return scanner.ending;
}
