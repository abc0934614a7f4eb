/* Aligned columns for people to read. */
#pragma once

#include "client/cli/command.h"

typedef struct sp_table sp_table;

/* `columns` holds the headings with '|' between them. One that starts with '>' aligns right. */
sp_table *sp_table_create(sp_cli *cli, const char *columns);
/* Cells fill each row from the left. Users' text is safe in them. */
void sp_table_cell(sp_table *table, const char *format, ...) SP_PRINTF(2);
void sp_table_print(const sp_table *table, int indent);
