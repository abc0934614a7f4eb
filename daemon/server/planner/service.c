#include "daemon/server/planner/handlers.h"
#include "shardplan/v1/planner.pb-c.h"

static const sp_method methods[] = {
    {"/shardplan.v1.Planner/MakePlan", &shardplan__v1__plan_request__descriptor,
     sp_handle_make_plan, .pure = true, .packed = true},
    {"/shardplan.v1.Planner/WatchPlan", &shardplan__v1__plan_request__descriptor,
     sp_handle_watch_plan, .streaming = SP_SERVER_STREAM, .packed = true},
    {"/shardplan.v1.Planner/GetPlan", &shardplan__v1__get_plan_request__descriptor,
     sp_handle_get_plan},
    {"/shardplan.v1.Planner/ListStrategies", &shardplan__v1__strategies_request__descriptor,
     sp_handle_list_strategies, .lane = SP_LANE_SOLVE, .packed = true},
    {"/shardplan.v1.Planner/VerifyPlan", &shardplan__v1__verify_request__descriptor,
     sp_handle_verify_plan, .lane = SP_LANE_BULK, .packed = true},
    {0},
};

const sp_service sp_planner_service = {.methods = methods};
