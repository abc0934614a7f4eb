#include "daemon/server/analysis/handlers.h"

static const sp_method methods[] = {
    {"/shardplan.v1.Analysis/Trace", &shardplan__v1__trace_request__descriptor, sp_handle_trace,
     .packed = true},
    {"/shardplan.v1.Analysis/Chunk", &shardplan__v1__chunk_request__descriptor, sp_handle_chunk,
     .packed = true},
    {"/shardplan.v1.Analysis/Partition", &shardplan__v1__partition_request__descriptor,
     sp_handle_partition, .packed = true},
    {0},
};

const sp_service sp_analysis_service = {.methods = methods};
