/* The services of shardplan.v1. */
#pragma once

#include <protobuf-c/protobuf-c.h>

/* Ends with NULL. */
extern const ProtobufCServiceDescriptor *const sp_schema_services[];
