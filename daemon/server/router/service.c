/* Every method runs on the bulk lane, in its turn by a guess at how many transfers it lists. */
#include "daemon/server/router/handlers.h"
#include "shardplan/v1/route.pb-c.h"

#include <math.h>

static const double SECONDS_A_TRANSFER = 3e-7;

static double ranks_of(const int64_t *mesh, size_t axes)
{
    double ranks = 1;
    for (size_t axis = 0; axis < axes; axis++)
        ranks = fmin(ranks * fmax((double)mesh[axis], 1), 1e9);
    return ranks;
}

/* As if every rank sent to every other. */
static double guess_transfers(const Shardplan__V1__LayoutChange *change, bool of_one_rank)
{
    const double sources = ranks_of(change->mesh, change->n_mesh);
    const double targets =
        change->n_to_mesh ? ranks_of(change->to_mesh, change->n_to_mesh) : sources;
    return of_one_rank ? sources + targets : sources * targets;
}

static bool queue(sp_request *request, sp_continuation work, double transfers, sp_error *error)
{
    work.lane = SP_LANE_BULK;
    work.seconds = (transfers + 1) * SECONDS_A_TRANSFER;
    return sp_request_continue(request, &work, error);
}

static bool find_route(sp_request *request, const void *message, sp_error *error)
{
    const Shardplan__V1__RouteRequest *asked = message;
    const double transfers =
        asked->change
            ? guess_transfers(asked->change, asked->steps_only && !asked->change->n_to_mesh)
            : 0;
    return queue(request, (sp_continuation){.run = sp_handle_find_route, message}, transfers,
                 error);
}

static bool list_transfers(sp_request *request, const void *message, sp_error *error)
{
    const Shardplan__V1__TransfersRequest *asked = message;
    enum { USUAL_KINDS_OF_TENSORS = 8 };
    double largest = 0;
    for (size_t index = 0; index < asked->n_changes; index++)
        largest = fmax(largest, guess_transfers(asked->changes[index], asked->filter_case != 0));
    const double transfers = largest * fmin((double)asked->n_changes, USUAL_KINDS_OF_TENSORS);
    return queue(request, (sp_continuation){.run = sp_handle_list_transfers, message}, transfers,
                 error);
}

static bool plan_reshard(sp_request *request, const void *message, sp_error *error)
{
    const Shardplan__V1__ReshardRequest *asked = message;
    double pieces = 0;
    for (size_t index = 0; index < asked->n_tensors; index++)
        pieces += (double)asked->tensors[index]->n_pieces + 1;
    const double ranks =
        fmax(ranks_of(asked->mesh, asked->n_mesh), ranks_of(asked->live_mesh, asked->n_live_mesh));
    return queue(request, (sp_continuation){.run = sp_handle_plan_reshard, message}, pieces * ranks,
                 error);
}

static const sp_method methods[] = {
    {"/shardplan.v1.Router/FindRoute", &shardplan__v1__route_request__descriptor, find_route,
     .lane = SP_LANE_BULK},
    {"/shardplan.v1.Router/ListTransfers", &shardplan__v1__transfers_request__descriptor,
     list_transfers, .lane = SP_LANE_BULK},
    {"/shardplan.v1.Router/PlanReshard", &shardplan__v1__reshard_request__descriptor, plan_reshard,
     .lane = SP_LANE_BULK},
    {0},
};

const sp_service sp_router_service = {.methods = methods};
