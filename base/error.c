#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void sp_error_set(sp_error *error, sp_code code, const char *format, ...)
{
    /* The arguments may point into the old message. */
    sp_error worded = {.code = code};
    va_list args;
    va_start(args, format);
    vsnprintf(worded.message, sizeof worded.message, format, args);
    va_end(args);
    *error = worded;
}

void sp_error_prefix(sp_error *error, const char *format, ...)
{
    /* Half the room at most, so that a long name cannot push the reason out. */
    char context[sizeof error->message / 2];
    va_list args;
    va_start(args, format);
    vsnprintf(context, sizeof context, format, args);
    va_end(args);
    sp_error_set(error, error->code, "%s: %s", context, error->message);
}
