#include "client/cli/analysis/regions.h"

#include "base/checked.h"
#include "base/text.h"
#include "client/cli/table.h"

#include <inttypes.h>

typedef Shardplan__V1__ChunkRegion chunk_region;

enum { MOST_PORTS_SHOWN = 2, MOST_DEPTH = 8 };

/* Regions in their own order, each with those directly inside it. */
typedef struct region_tree {
    const chunk_region *region;
    SP_LIST(char *) nodes; /* those of inner regions too */
    SP_LIST(struct region_tree *) inner;
} region_tree;

typedef struct planter {
    sp_arena *arena;
    const Shardplan__V1__Chunking *chunking;
    const Shardplan__V1__PlanNames *names;
    bool *planted; /* by region; a plan from a file may name one twice */
} planter;

const char *sp_listed_name(char *const *names, size_t count, size_t index)
{
    return index < count ? names[index] : "?";
}

static void plant_steps(const planter *p, Shardplan__V1__ChunkStep *const *steps, size_t count,
                        int depth, region_tree *tree)
{
    for (size_t s = 0; s < count; s++) {
        const Shardplan__V1__ChunkStep *step = steps[s];
        if (step->kind_case == SHARDPLAN__V1__CHUNK_STEP__KIND_NODE)
            *SP_PUSH(p->arena, &tree->nodes) =
                (char *)sp_listed_name(p->names->nodes, p->names->n_nodes, step->node);
        if (step->kind_case != SHARDPLAN__V1__CHUNK_STEP__KIND_REGION || depth == MOST_DEPTH ||
            step->region >= p->chunking->n_regions || p->planted[step->region])
            continue;
        p->planted[step->region] = true;
        region_tree *inner = *SP_PUSH(p->arena, &tree->inner) = SP_NEW(p->arena, region_tree, 1);
        inner->region = p->chunking->regions[step->region];
        plant_steps(p, inner->region->steps, inner->region->n_steps, depth + 1, inner);
        for (int n = 0; n < inner->nodes.count; n++)
            *SP_PUSH(p->arena, &tree->nodes) = inner->nodes.items[n];
    }
}

static region_tree plant(sp_arena *arena, const Shardplan__V1__Chunking *chunking,
                         const Shardplan__V1__PlanNames *names)
{
    region_tree root = {0};
    if (chunking) {
        const planter p = {arena, chunking, names, SP_NEW(arena, bool, chunking->n_regions)};
        plant_steps(&p, chunking->steps, chunking->n_steps, 0, &root);
    }
    return root;
}

static void write_ports(sp_json *json, const char *key, Shardplan__V1__ChunkPort *const *ports,
                        size_t count, const Shardplan__V1__PlanNames *names)
{
    sp_json_begin_array(json, key);
    for (size_t i = 0; i < count; i++) {
        const Shardplan__V1__ChunkPort *port = ports[i];
        sp_json_begin_object(json, NULL);
        sp_json_string(json, "tensor",
                       sp_listed_name(names->tensors, names->n_tensors, port->tensor));
        if (port->dim < 0) {
            sp_json_null(json, "dim");
        } else {
            sp_json_int(json, "dim", port->dim);
            sp_json_int(json, "outer", port->outer);
            sp_json_int(json, "inner", port->inner);
        }
        if (*port->reduction)
            sp_json_string(json, "reduction", port->reduction);
        sp_json_end_object(json);
    }
    sp_json_end_array(json);
}

static void write_inner(sp_json *json, const char *key, const region_tree *parent,
                        const Shardplan__V1__PlanNames *names)
{
    sp_json_begin_array(json, key);
    for (int i = 0; i < parent->inner.count; i++) {
        const region_tree *tree = parent->inner.items[i];
        const chunk_region *region = tree->region;
        sp_json_begin_object(json, NULL);
        sp_json_strings(json, "nodes", tree->nodes.items, (size_t)tree->nodes.count);
        sp_json_int(json, "chunk_size", region->chunk_size);
        sp_json_int(json, "extent", region->extent);
        write_ports(json, "inputs", region->inputs, region->n_inputs, names);
        write_ports(json, "outputs", region->outputs, region->n_outputs, names);
        write_inner(json, "regions", tree, names);
        sp_json_end_object(json);
    }
    sp_json_end_array(json);
}

void sp_json_regions(sp_json *json, const char *key, const Shardplan__V1__Chunking *chunking,
                     const Shardplan__V1__PlanNames *names)
{
    const region_tree root = plant(sp_json_arena(json), chunking, names);
    write_inner(json, key, &root, names);
}

/* "x:1, loss (sum)"; inputs that are read whole are left out. */
static const char *ports_text(sp_arena *arena, Shardplan__V1__ChunkPort *const *ports, size_t count,
                              const Shardplan__V1__PlanNames *names)
{
    sp_text text = {arena};
    int listed = 0;
    for (size_t i = 0; i < count; i++) {
        const Shardplan__V1__ChunkPort *port = ports[i];
        if ((port->dim < 0 && !*port->reduction) || ++listed > MOST_PORTS_SHOWN)
            continue;
        sp_text_printf(&text, "%s%s", listed > 1 ? ", " : "",
                       sp_listed_name(names->tensors, names->n_tensors, port->tensor));
        if (port->dim < 0)
            sp_text_printf(&text, " (%s)", port->reduction);
        else
            sp_text_printf(&text, ":%d", port->dim);
    }
    if (listed > MOST_PORTS_SHOWN)
        sp_text_printf(&text, " and %d more", listed - MOST_PORTS_SHOWN);
    return listed ? sp_text_string(&text) : "-";
}

static void add_rows(sp_arena *arena, sp_table *table, const region_tree *parent, int indent,
                     const Shardplan__V1__PlanNames *names)
{
    for (int i = 0; i < parent->inner.count; i++) {
        const region_tree *tree = parent->inner.items[i];
        const chunk_region *region = tree->region;
        const size_t count = (size_t)tree->nodes.count;
        sp_table_cell(table, "%*s%s .. %s", indent, "", sp_listed_name(tree->nodes.items, count, 0),
                      sp_listed_name(tree->nodes.items, count, count - 1));
        sp_table_cell(table, "%zu", count);
        sp_table_cell(table, "%" PRId64 " of %" PRId64, region->chunk_size, region->extent);
        sp_table_cell(table, "%s", ports_text(arena, region->inputs, region->n_inputs, names));
        sp_table_cell(table, "%s", ports_text(arena, region->outputs, region->n_outputs, names));
        add_rows(arena, table, tree, indent + 2, names);
    }
}

void sp_print_regions(sp_cli *cli, const Shardplan__V1__Chunking *chunking,
                      const Shardplan__V1__PlanNames *names, int indent)
{
    sp_arena *arena = sp_cli_arena(cli);
    const region_tree root = plant(arena, chunking, names);
    sp_table *table = sp_table_create(cli, "region|>nodes|>chunk|sliced inputs|outputs");
    add_rows(arena, table, &root, 0, names);
    sp_table_print(table, indent);
}
