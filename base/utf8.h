/* Users' text: checking it, and making it safe to show. */
#pragma once

#include "base/arena.h"
#include "base/bytes.h"

/* Well-formed UTF-8 without NULs. */
bool sp_utf8_is_valid(const void *bytes, size_t length);

/* `text` with control characters (line breaks too) and bad bytes spelled \xNN: one line that is
 * safe for a terminal or a log. `text` itself when nothing needs that. */
const char *sp_printable(sp_arena *arena, const char *text);
/* The same into a buffer, cut at a whole character. */
void sp_printable_into(char *buffer, size_t size, const char *text);

/* A text file's contents as UTF-8: without a byte order mark, and converted if it is UTF-16. */
sp_bytes sp_utf8_from_file(sp_arena *arena, sp_bytes contents);
