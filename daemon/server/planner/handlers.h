/* The RPCs of planner.proto. */
#pragma once

#include "daemon/server/service.h"

bool sp_handle_make_plan(sp_request *request, const void *message, sp_error *error);
bool sp_handle_watch_plan(sp_request *request, const void *message, sp_error *error);
bool sp_handle_get_plan(sp_request *request, const void *message, sp_error *error);
bool sp_handle_list_strategies(sp_request *request, const void *message, sp_error *error);
bool sp_handle_verify_plan(sp_request *request, const void *message, sp_error *error);
