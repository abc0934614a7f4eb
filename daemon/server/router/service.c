#include "daemon/server/router/handlers.h"
#include "shardplan/v1/route.pb-c.h"

static const sp_method methods[] = {
    {"/shardplan.v1.Router/FindRoute", &shardplan__v1__route_request__descriptor,
     sp_handle_find_route},
    {"/shardplan.v1.Router/ListTransfers", &shardplan__v1__transfers_request__descriptor,
     sp_handle_list_transfers},
    {"/shardplan.v1.Router/PlanReshard", &shardplan__v1__reshard_request__descriptor,
     sp_handle_plan_reshard},
    {0},
};

const sp_service sp_router_service = {.methods = methods};
