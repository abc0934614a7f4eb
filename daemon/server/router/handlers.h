/* The methods of the Router service, a file each. */
#pragma once

#include "daemon/server/service.h"

bool sp_handle_find_route(sp_request *request, const void *message, sp_error *error);
bool sp_handle_list_transfers(sp_request *request, const void *message, sp_error *error);
bool sp_handle_plan_reshard(sp_request *request, const void *message, sp_error *error);
