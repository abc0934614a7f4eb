#include "daemon/server/daemon.h"

int main(int argc, char **argv)
{
    (void)argc;
    return sp_daemon_main(argv, NULL);
}
