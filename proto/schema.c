#include "proto/schema.h"

#include "shardplan/v1/admin.pb-c.h"
#include "shardplan/v1/analysis.pb-c.h"
#include "shardplan/v1/meta.pb-c.h"
#include "shardplan/v1/planner.pb-c.h"
#include "shardplan/v1/route.pb-c.h"
#include "shardplan/v1/solver.pb-c.h"
#include "shardplan/v1/transfer.pb-c.h"

const ProtobufCServiceDescriptor *const sp_schema_services[] = {
    &shardplan__v1__admin__descriptor,     &shardplan__v1__analysis__descriptor,
    &shardplan__v1__meta__descriptor,      &shardplan__v1__planner__descriptor,
    &shardplan__v1__router__descriptor,    &shardplan__v1__solver__descriptor,
    &shardplan__v1__transfers__descriptor, NULL,
};
