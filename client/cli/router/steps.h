/* A route's steps, as every command shows them. */
#pragma once

#include "base/json_writer.h"
#include "shardplan/v1/plan.pb-c.h"

/* "all_reduce" */
const char *sp_step_name(sp_arena *arena, const Shardplan__V1__Step *step);
/* A list of {kind, axes, to, bytes, seconds}. */
void sp_json_steps(sp_arena *arena, sp_json *json, const char *key,
                   Shardplan__V1__Step *const *steps, size_t count);
