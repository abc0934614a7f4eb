/* Values as people type them. Spaces around a value and letter case never matter. */
#pragma once

#include "base/arena.h"

enum { SP_PARSED_MESH_AXES = 4 };

/* "80GiB", "80 GB", "1.5g", "4096". A unit without B (80G, 80Gi) is binary, as in systemd. */
bool sp_parse_bytes(const char *text, int64_t *bytes, sp_error *error);
/* "10", "2.5s", "500ms", "5min", "1h". Finite and not negative. */
bool sp_parse_seconds(const char *text, double *seconds, sp_error *error);
bool sp_parse_int(const char *text, int64_t least, int64_t most, int64_t *value, sp_error *error);
/* true, yes, on, 1; false, no, off, 0. */
bool sp_parse_bool(const char *text, bool *value, sp_error *error);
/* "8", "8x8", "2X4", "2,4", "(2, 4)". Every size is at least 1. */
bool sp_parse_mesh(const char *text, int64_t sizes[SP_PARSED_MESH_AXES], int *axes,
                   sp_error *error);

/* A copy without the white space at its ends. */
char *sp_trimmed(sp_arena *arena, const char *text);
