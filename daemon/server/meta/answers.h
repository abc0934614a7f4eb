/* Computes the Meta service's answers. */
#pragma once

#include "base/stop.h"
#include "daemon/server/codec/graph_decode.h"
#include "shardplan/v1/meta.pb-c.h"

/* Both fill an initialised answer. */
bool sp_answer_op(sp_arena *arena, const Shardplan__V1__OpCall *call, Shardplan__V1__OpMeta *answer,
                  sp_error *error);
/* `graph` is the request's, packed. */
bool sp_answer_graph(sp_arena *arena, const Shardplan__V1__GraphMetaRequest *request,
                     sp_bytes graph, const sp_stop *stop, Shardplan__V1__GraphMeta *answer,
                     sp_error *error);
