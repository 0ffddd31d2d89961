#include "base/buffer.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static bool make_room(struct buffer *buffer, size_t bytes)
{
    if (buffer->length + bytes <= buffer->capacity)
        return true;
    size_t capacity = max_size(2 * (buffer->length + bytes), PAGE_BYTES);
    char *text = malloc(capacity);
    if (!text)
        return false;
    if (buffer->text)
        memcpy(text, buffer->text, buffer->length);
    free(buffer->text);
    buffer->text = text;
    buffer->capacity = capacity;
    return true;
}

void pp_buffer_print(struct buffer *buffer, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);
    buffer->failed = buffer->failed || length < 0 || !make_room(buffer, (size_t)length + 1);
    if (buffer->failed)
        return;
    va_start(arguments, format);
    (void)vsnprintf(buffer->text + buffer->length, (size_t)length + 1, format, arguments);
    va_end(arguments);
    buffer->length += (size_t)length;
}
