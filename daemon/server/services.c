#include "daemon/server/frame.h"

extern const sp_service sp_planner_service, sp_meta_service, sp_solver_service, sp_router_service,
    sp_transfer_service, sp_analysis_service, sp_admin_service, sp_health_service,
    sp_reflection_service;

const sp_service *const sp_services[] = {
    &sp_planner_service,    &sp_meta_service,
    &sp_solver_service,     &sp_router_service,
    &sp_transfer_service,   &sp_analysis_service,
    &sp_admin_service,      &sp_health_service,
    &sp_reflection_service, NULL,
};
