#include "daemon/server/service.h"

static const sp_method methods[] = {{0}};

const sp_service sp_planner_service = {.methods = methods};
