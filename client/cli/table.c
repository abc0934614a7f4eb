#include "client/cli/table.h"

#include "base/checked.h"
#include "base/text.h"
#include "client/cli/cli.h"

#include <string.h>

typedef struct column {
    bool right;
    int width;
} column;

struct sp_table {
    sp_cli *cli;
    SP_LIST(column) columns;
    SP_LIST(const char *) cells; /* the headings first */
    bool has_headings;
};

static int width_of(const char *text)
{
    int characters = 0;
    for (; *text; text++)
        characters += (*text & 0xc0) != 0x80;
    return characters;
}

sp_table *sp_table_create(sp_cli *cli, const char *columns)
{
    sp_table *table = SP_NEW(cli->arena, sp_table, 1);
    table->cli = cli;
    for (char *rest = sp_strdup(cli->arena, columns); rest;) {
        const char *heading = strsep(&rest, "|");
        const bool right = *heading == '>';
        *SP_PUSH(cli->arena, &table->columns) = (column){right, width_of(heading + right)};
        *SP_PUSH(cli->arena, &table->cells) = heading + right;
        table->has_headings |= heading[right] != '\0';
    }
    return table;
}

void sp_table_cell(sp_table *table, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    const char *text = sp_cli_escaped(table->cli, format, args);
    va_end(args);
    column *under = &table->columns.items[table->cells.count % table->columns.count];
    under->width = (int)sp_max(under->width, width_of(text));
    *SP_PUSH(table->cli->arena, &table->cells) = text;
}

void sp_table_print(const sp_table *table, int indent)
{
    const int columns = table->columns.count, cells = table->cells.count;
    for (int row = table->has_headings ? 0 : columns; row < cells; row += columns) {
        int owed = indent; /* spaces are written only before text, so no line ends in them */
        for (int at = 0; at < columns && row + at < cells; at++) {
            const column *under = &table->columns.items[at];
            const char *text = table->cells.items[row + at];
            const int padding = under->width - width_of(text);
            owed += under->right ? padding : 0;
            if (*text) {
                printf("%*s%s", owed, "", text);
                owed = 0;
            }
            owed += 2 + (under->right ? 0 : padding);
        }
        putchar('\n');
    }
}
