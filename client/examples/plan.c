/* Plans a graph on a 2x4 mesh, and prints the layouts of the named tensors.
 *
 *     cc plan.c $(pkg-config --cflags --libs shardplan) -o plan
 *     ./plan model.pt2 lm_head.weight */
#include <shardplan.h>

#include <stdio.h>

int main(int count, char **words)
{
    if (count < 2) {
        fputs("usage: plan GRAPH [NAME]...\n", stderr);
        return 2;
    }
    shardplan_error error;
    shardplan_client *client = shardplan_connect(NULL, &error);
    shardplan_plan *plan =
        client ? shardplan_make_plan(client, words[1], "{\"mesh\": [2, 4]}", &error) : NULL;
    shardplan_disconnect(client);
    if (!plan) {
        fprintf(stderr, "%s\n", error.message);
        return 1;
    }
    printf("%s: %g s a step\n", shardplan_plan_key(plan), shardplan_plan_step_seconds(plan));
    for (int i = 2; i < count; i++) {
        const char *layout = shardplan_plan_layout(plan, words[i]);
        printf("%s: %s\n", words[i], layout ? layout : "no such tensor");
    }
    shardplan_plan_free(plan);
    return 0;
}
