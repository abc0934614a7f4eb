#include "base/suggest.h"

#include "base/checked.h"

#include <ctype.h>
#include <string.h>

enum { LONGEST_NAME = 255 };

static int folded(char letter)
{
    return letter == '-' ? '_' : tolower((unsigned char)letter);
}

bool sp_same_name(const char *a, const char *b)
{
    for (; *a && folded(*a) == folded(*b); a++, b++) {
    }
    return !*a && !*b;
}

/* Insertions, deletions, replacements, and swaps of neighbours. */
static int edit_distance(const char *a, int a_length, const char *b, int b_length)
{
    int rows[3][LONGEST_NAME + 1] = {{0}};
    for (int j = 0; j <= b_length; j++)
        rows[0][j] = j;
    for (int i = 1; i <= a_length; i++) {
        int *row = rows[i % 3];
        const int *above = rows[(i + 2) % 3], *two_above = rows[(i + 1) % 3];
        row[0] = i;
        for (int j = 1; j <= b_length; j++) {
            const int replaced = above[j - 1] + (folded(a[i - 1]) != folded(b[j - 1]));
            row[j] = (int)sp_min(replaced, sp_min(above[j], row[j - 1]) + 1);
            if (i > 1 && j > 1 && folded(a[i - 1]) == folded(b[j - 2]) &&
                folded(a[i - 2]) == folded(b[j - 1]))
                row[j] = (int)sp_min(row[j], two_above[j - 2] + 1);
        }
    }
    return rows[a_length % 3][b_length];
}

void sp_suggestion_offer(sp_suggestion *suggestion, const char *name)
{
    const char *typed = suggestion->typed;
    const int typed_length = (int)strnlen(typed, LONGEST_NAME);
    const int name_length = (int)strnlen(name, LONGEST_NAME);
    const int distance = edit_distance(typed, typed_length, name, name_length);
    const bool part = sp_min(typed_length, name_length) >= 3 &&
                      (strcasestr(name, typed) || strcasestr(typed, name));
    const bool near = part || distance <= (sp_max(typed_length, name_length) + 2) / 3;
    if (near && (!suggestion->nearest || distance < suggestion->distance)) {
        suggestion->nearest = name;
        suggestion->distance = distance;
    }
}

const char *sp_suggestion_text(sp_arena *arena, const sp_suggestion *suggestion)
{
    return suggestion->nearest ? sp_format(arena, "; did you mean '%s'?", suggestion->nearest) : "";
}
