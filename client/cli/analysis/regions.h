/* Chunked regions, as JSON and for people. */
#pragma once

#include "client/cli/command.h"
#include "shardplan/v1/chunk.pb-c.h"
#include "shardplan/v1/plan.pb-c.h"

/* The name at an index of a PlanNames list, or "?" past its end. */
const char *sp_listed_name(char *const *names, size_t count, size_t index);

/* An array of the outermost regions, each with those inside it. `chunking` may be NULL. */
void sp_json_regions(sp_json *json, const char *key, const Shardplan__V1__Chunking *chunking,
                     const Shardplan__V1__PlanNames *names);
/* A table of the same. */
void sp_print_regions(sp_cli *cli, const Shardplan__V1__Chunking *chunking,
                      const Shardplan__V1__PlanNames *names, int indent);
