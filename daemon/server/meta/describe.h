/* Between a walk and the messages that answers for ops and for graphs share. */
#pragma once

#include "base/intern.h"
#include "daemon/planner/meta/walk.h"
#include "daemon/server/codec/graph_decode.h"
#include "shardplan/v1/meta.pb-c.h"

bool sp_size_decode(sp_symbols *symbols, const Shardplan__V1__Size *message, sp_size *size,
                    sp_error *error);
/* NULL on failure. */
const sp_meta *sp_meta_decode(sp_arena *arena, sp_symbols *symbols,
                              const Shardplan__V1__TensorMeta *message, sp_error *error);
/* Gives a value, whose meta is settled, its layout, and the walk its mesh. */
bool sp_distribution_decode(sp_meta_walk *walk, int value,
                            const Shardplan__V1__Distribution *message, sp_error *error);

/* Start with `sp_describer describer = {walk, {arena}}`, after the walk's run. */
typedef struct sp_describer {
    const sp_meta_walk *walk;
    sp_intern_table described; /* tensors that are alike share their messages */
} sp_describer;

void sp_describe_value(sp_describer *describer, int value, Shardplan__V1__DescribedTensor *tensor);
void sp_describe(sp_describer *describer, const sp_meta *meta, const sp_layout *layout,
                 Shardplan__V1__DescribedTensor *tensor);
/* `layout` is the gradient's; NULL leaves a null meta. */
void sp_describe_gradient(sp_describer *describer, int value, const sp_layout *layout,
                          Shardplan__V1__DescribedTensor *tensor);
/* These fill repeated fields. Guards come last, since describing adds to them. */
Shardplan__V1__NeededRedistribution **sp_describe_redistributions(const sp_meta_walk *walk,
                                                                  size_t *count);
Shardplan__V1__Symbol **sp_describe_symbols(const sp_meta_walk *walk, size_t *count);
char **sp_describe_guards(const sp_meta_walk *walk, size_t *count);
