/* From the JSON in a .pt2 archive to a Graph message. client/python/shardplan/graph.py makes the
 * same message from a program in memory. */
#pragma once

#include "base/intern.h"
#include "client/lib/graph/json_tree.h"
#include "proto/message.h"
#include "shardplan/v1/graph.pb-c.h"

typedef struct sp_export_reader {
    sp_arena *arena, *scratch;
    sp_error *error;
    SP_LIST(Shardplan__V1__Body *) bodies;
    sp_intern_table metas; /* equal ones share a message */
} sp_export_reader;

/* One body's recorded values: name -> sp_tree. */
typedef struct sp_export_scope {
    sp_export_reader *reader;
    sp_intern_table tensors, integers;
} sp_export_scope;

/* export.c. `program` is model.json. The message points to its strings. NULL on failure. */
Shardplan__V1__Graph *sp_export_read(sp_arena *arena, sp_arena *scratch, const sp_tree *program,
                                     sp_error *error);

/* export_body.c. Adds `graph` and its subgraphs to the reader's bodies. */
bool sp_export_read_body(sp_export_reader *reader, const sp_tree *graph, sp_export_scope *scope);

/* export_values.c */
/* NULL if the scope records nothing of that name. */
const sp_tree *sp_export_recorded(const sp_intern_table *values, const char *name);
/* A size's value, or its hint. False if it has neither. */
bool sp_export_example(const sp_tree *size, int64_t *value);
/* These leave the message NULL if `tree` is. */
bool sp_export_read_size(sp_export_reader *reader, const sp_tree *tree, Shardplan__V1__Size **size);
bool sp_export_read_meta(sp_export_reader *reader, const sp_tree *tree, bool may_require_grad,
                         Shardplan__V1__TensorMeta **meta);
/* `form` is the key that an argument has: "as_int". */
bool sp_export_read_item(sp_export_reader *reader, const char *form, const sp_tree *value,
                         Shardplan__V1__Item *item);
/* Of "as_ints", "as_int". NULL if the form is no list. */
const char *sp_export_item_form(const char *form);
