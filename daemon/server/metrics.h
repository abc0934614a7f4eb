/* Counts and latencies, for any thread, and their text for Prometheus. */
#pragma once

#include "base/text.h"

typedef struct sp_metrics sp_metrics;
struct Shardplan__V1__StatusResponse;

/* NULL when there is no memory. */
sp_metrics *sp_metrics_create(void);
void sp_metrics_destroy(sp_metrics *metrics);

/* Names are the program's own literals, never users' text. */
void sp_metrics_count_call(sp_metrics *metrics, const char *method, sp_code code, double seconds);
void sp_metrics_time_phase(sp_metrics *metrics, const char *phase, double seconds);

void sp_metrics_write(sp_metrics *metrics, const struct Shardplan__V1__StatusResponse *status,
                      sp_text *out);
/* gRPC's name for it: "INVALID_ARGUMENT". */
const char *sp_code_name(sp_code code);
