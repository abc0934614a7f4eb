/* Parts of the search space: what pins leave of it, the baselines' families, an earlier plan. */
#pragma once

#include "daemon/planner/shard/space/model.h"

bool sp_family_applies(const sp_space *space, sp_family family);

/* By variable, as sp_restriction wants it. A family fixes how inputs are split and how parameters
 * are stored and used, and leaves the rest to the search. */
const bool *const *sp_allow_family(const sp_model *model, sp_family family);
/* That of FSDP, with a mixture's experts on their own ranks. */
const bool *const *sp_allow_routed_fsdp(const sp_model *model);
/* A family's, without the pins. */
const bool *const *sp_allow_baseline(const sp_model *model, sp_family family);
/* Of that, what does on the axes that split the batch just what `fastest` does. */
const bool *const *sp_allow_baseline_like(const sp_model *model, sp_family family,
                                          sp_decisions fastest);
/* The family's stored layouts and the pins, with parameters used in any way. */
const bool *const *sp_allow_stored_as(const sp_model *model, sp_family family);
/* Only the stored layouts and strategies of a plan for the same graph at other sizes.
 * NULL if the space lacks one of them. */
const bool *const *sp_allow_earlier(const sp_model *model, const sp_plan *earlier);
