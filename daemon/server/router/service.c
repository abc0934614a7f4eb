#include "daemon/server/service.h"

static const sp_method methods[] = {{0}};

const sp_service sp_router_service = {.methods = methods};
