#include "daemon/planner/shard/search/host_share.h"

#include <math.h>

enum { SHARE_STEPS = 64 };

double sp_longest_path(sp_pass_seconds times)
{
    return fmax(sp_mean_seconds(times, (sp_host_shares){0}),
                fmax(sp_mean_seconds(times, (sp_host_shares){.forward = 1}),
                     sp_mean_seconds(times, (sp_host_shares){.forward = 1, .backward = 1})));
}

double sp_best_known_mean(const sp_known_times *known, sp_host_shares shares)
{
    double least = INFINITY;
    for (int i = 0; i < known->count; i++)
        least = fmin(least, sp_mean_seconds(known->items[i], shares));
    return least;
}

sp_host_shares sp_hardest_shares(const sp_known_times *known, double least_device)
{
    sp_host_shares hardest = {0};
    double longest = sp_best_known_mean(known, hardest);
    for (int forward = 1; forward <= SHARE_STEPS * (1 - least_device); forward++)
        for (int backward = 0; backward <= forward; backward++) {
            const sp_host_shares shares = {(double)forward / SHARE_STEPS,
                                           (double)backward / SHARE_STEPS};
            const double seconds = sp_best_known_mean(known, shares);
            if (seconds > longest) {
                longest = seconds;
                hardest = shares;
            }
        }
    return hardest;
}
