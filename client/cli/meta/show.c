#include "client/cli/meta/show.h"

#include "base/intern.h"
#include "base/text.h"
#include "client/cli/router/steps.h"
#include "client/cli/table.h"

#include <inttypes.h>
#include <string.h>

typedef Shardplan__V1__DescribedTensor described;

static void write_shape(sp_json *json, const char *key, Shardplan__V1__Size *const *sizes,
                        size_t rank)
{
    sp_json_begin_array(json, key);
    for (size_t i = 0; i < rank; i++) {
        if (sizes[i]->kind_case == SHARDPLAN__V1__SIZE__KIND_EXPRESSION)
            sp_json_string(json, NULL, sizes[i]->expression);
        else
            sp_json_int(json, NULL, sizes[i]->value);
    }
    sp_json_end_array(json);
}

static void write_tensor(sp_json *json, const char *key, const described *tensor)
{
    const Shardplan__V1__Distribution *distribution = tensor->distribution;
    if (!tensor->meta) {
        sp_json_null(json, key);
        return;
    }
    sp_json_begin_object(json, key);
    write_shape(json, "shape", tensor->meta->shape, tensor->meta->n_shape);
    sp_json_string(json, "dtype", tensor->meta->dtype);
    sp_json_bool(json, "requires_grad", tensor->meta->requires_grad);
    if (distribution) {
        sp_json_ints(json, "mesh", distribution->mesh, distribution->n_mesh);
        sp_json_string(json, "layout", distribution->layout);
        write_shape(json, "local_shape", distribution->local_shape, distribution->n_local_shape);
    }
    sp_json_end_object(json);
}

static void write_by_name(sp_json *json, const char *key, described *const *tensors, size_t count)
{
    sp_json_begin_object(json, key);
    for (size_t i = 0; i < count; i++)
        write_tensor(json, tensors[i]->name, tensors[i]);
    sp_json_end_object(json);
}

static void write_redistributions(sp_json *json, Shardplan__V1__NeededRedistribution *const *needed,
                                  size_t count)
{
    sp_json_begin_array(json, "redistributions");
    for (size_t i = 0; i < count; i++) {
        sp_json_begin_object(json, NULL);
        if (*needed[i]->tensor) {
            sp_json_string(json, "tensor", needed[i]->tensor);
            sp_json_string(json, "consumer", needed[i]->consumer);
        }
        sp_json_int(json, "operand", needed[i]->operand);
        sp_json_string(json, "from", needed[i]->from);
        sp_json_string(json, "to", needed[i]->to);
        sp_json_steps(sp_json_arena(json), json, "steps", needed[i]->steps, needed[i]->n_steps);
        sp_json_end_object(json);
    }
    sp_json_end_array(json);
}

static void write_symbols(sp_json *json, Shardplan__V1__Symbol *const *symbols, size_t count)
{
    sp_json_begin_object(json, "symbols");
    for (size_t i = 0; i < count; i++) {
        sp_json_begin_object(json, symbols[i]->name);
        if (symbols[i]->example_case)
            sp_json_int(json, "hint", symbols[i]->hint);
        if (symbols[i]->min != INT64_MIN)
            sp_json_int(json, "min", symbols[i]->min);
        if (symbols[i]->upper_case)
            sp_json_int(json, "max", symbols[i]->max);
        sp_json_end_object(json);
    }
    sp_json_end_object(json);
}

static void write_scalar(sp_json *json, const Shardplan__V1__Item *scalar)
{
    sp_json_begin_object(json, NULL);
    if (scalar->kind_case == SHARDPLAN__V1__ITEM__KIND_EXPRESSION)
        sp_json_string(json, "scalar", scalar->expression);
    else if (scalar->kind_case == SHARDPLAN__V1__ITEM__KIND_REAL)
        sp_json_double(json, "scalar", scalar->real);
    else if (scalar->kind_case == SHARDPLAN__V1__ITEM__KIND_FLAG)
        sp_json_bool(json, "scalar", scalar->flag);
    else
        sp_json_int(json, "scalar", scalar->integer);
    sp_json_end_object(json);
}

static void write_results(sp_json *json, const Shardplan__V1__OpMeta *answer)
{
    sp_json_begin_array(json, "out");
    for (size_t i = 0; i < answer->n_outputs; i++)
        write_tensor(json, NULL, answer->outputs[i]);
    if (answer->scalar)
        write_scalar(json, answer->scalar);
    sp_json_end_array(json);
    if (answer->n_gradients) {
        sp_json_begin_array(json, "gradients");
        for (size_t i = 0; i < answer->n_gradients; i++)
            write_tensor(json, NULL, answer->gradients[i]);
        sp_json_end_array(json);
    }
    if (answer->n_redistributions)
        write_redistributions(json, answer->redistributions, answer->n_redistributions);
    if (answer->n_symbols) {
        write_symbols(json, answer->symbols, answer->n_symbols);
        sp_json_strings(json, "guards", answer->guards, answer->n_guards);
    }
}

void sp_json_op_meta(sp_json *json, const Shardplan__V1__OpMeta *answer)
{
    sp_json_begin_object(json, NULL);
    if (*answer->error)
        sp_json_string(json, "error", answer->error);
    else
        write_results(json, answer);
    sp_json_end_object(json);
}

void sp_json_graph_meta(sp_json *json, const Shardplan__V1__GraphMeta *answer)
{
    sp_json_begin_object(json, NULL);
    write_by_name(json, "tensors", answer->tensors, answer->n_tensors);
    sp_json_strings(json, "inputs", answer->inputs, answer->n_inputs);
    sp_json_strings(json, "outputs", answer->outputs, answer->n_outputs);
    sp_json_begin_object(json, "attributes");
    for (size_t i = 0; i < answer->n_attributes; i++)
        sp_json_string(json, answer->attributes[i]->target, answer->attributes[i]->tensor);
    sp_json_end_object(json);
    sp_json_strings(json, "fallbacks", answer->fallbacks, answer->n_fallbacks);
    write_by_name(json, "gradients", answer->gradients, answer->n_gradients);
    write_redistributions(json, answer->redistributions, answer->n_redistributions);
    write_symbols(json, answer->symbols, answer->n_symbols);
    sp_json_strings(json, "guards", answer->guards, answer->n_guards);
    sp_json_end_object(json);
}

static const char *shape_text(sp_arena *arena, Shardplan__V1__Size *const *sizes, size_t rank)
{
    sp_text text = {arena};
    sp_text_puts(&text, "[");
    for (size_t i = 0; i < rank; i++) {
        sp_text_puts(&text, i ? ", " : "");
        if (sizes[i]->kind_case == SHARDPLAN__V1__SIZE__KIND_EXPRESSION)
            sp_text_puts(&text, sizes[i]->expression);
        else
            sp_text_printf(&text, "%" PRId64, sizes[i]->value);
    }
    sp_text_puts(&text, "]");
    return sp_text_string(&text);
}

/* Parameters go by their attributes, which people know. */
static void print_tensors(sp_cli *cli, const Shardplan__V1__GraphMeta *answer, const char *heading,
                          described *const *tensors, size_t count)
{
    sp_arena *arena = sp_cli_arena(cli);
    sp_intern_table targets = {arena};
    for (size_t i = 0; i < answer->n_attributes; i++)
        *sp_intern_value(&targets, answer->attributes[i]->tensor,
                         strlen(answer->attributes[i]->tensor)) = answer->attributes[i]->target;
    const bool distributed = answer->n_tensors && answer->tensors[0]->distribution;
    sp_table *table = sp_table_create(cli, sp_format(arena, "%s|dtype|shape|grad%s", heading,
                                                     distributed ? "|layout|local shape" : ""));
    for (size_t i = 0; i < count; i++) {
        const Shardplan__V1__TensorMeta *meta = tensors[i]->meta;
        const Shardplan__V1__Distribution *where = tensors[i]->distribution;
        const char *target = *sp_intern_value(&targets, tensors[i]->name, strlen(tensors[i]->name));
        sp_table_cell(table, "%s", target ? target : tensors[i]->name);
        sp_table_cell(table, "%s", meta ? meta->dtype : "none");
        sp_table_cell(table, "%s", meta ? shape_text(arena, meta->shape, meta->n_shape) : "");
        sp_table_cell(table, "%s", meta && meta->requires_grad ? "yes" : "");
        if (!distributed)
            continue;
        sp_table_cell(table, "%s", where ? where->layout : "");
        sp_table_cell(table, "%s",
                      where ? shape_text(arena, where->local_shape, where->n_local_shape) : "");
    }
    sp_table_print(table, 0);
    sp_cli_print(cli, "\n");
}

static void print_redistributions(sp_cli *cli, const Shardplan__V1__GraphMeta *answer)
{
    sp_table *table = sp_table_create(cli, "redistribute|for|from|to|steps");
    for (size_t i = 0; i < answer->n_redistributions; i++) {
        const Shardplan__V1__NeededRedistribution *needed = answer->redistributions[i];
        sp_text steps = {sp_cli_arena(cli)};
        for (size_t s = 0; s < needed->n_steps; s++)
            sp_text_printf(&steps, "%s%s", s ? ", " : "",
                           sp_step_name(steps.arena, needed->steps[s]));
        sp_table_cell(table, "%s", needed->tensor);
        sp_table_cell(table, "%s", needed->consumer);
        sp_table_cell(table, "%s", needed->from);
        sp_table_cell(table, "%s", needed->to);
        sp_table_cell(table, "%s", sp_text_string(&steps));
    }
    sp_table_print(table, 0);
    sp_cli_print(cli, "\n");
}

static void print_list(sp_cli *cli, const char *label, char *const *items, size_t count)
{
    for (size_t i = 0; i < count; i++)
        sp_cli_print(cli, i + 1 == count ? "%s%s\n" : "%s%s", i ? ", " : label, items[i]);
}

static void print_symbol(sp_cli *cli, const Shardplan__V1__Symbol *symbol)
{
    if (symbol->example_case)
        sp_cli_print(cli, "Symbol %s: %" PRId64 " in the example", symbol->name, symbol->hint);
    else
        sp_cli_print(cli, "Symbol %s: the data decides it", symbol->name);
    if (symbol->min != INT64_MIN)
        sp_cli_print(cli, ", at least %" PRId64, symbol->min);
    if (symbol->upper_case)
        sp_cli_print(cli, ", at most %" PRId64, symbol->max);
    sp_cli_print(cli, "\n");
}

void sp_print_graph_meta(sp_cli *cli, const Shardplan__V1__GraphMeta *answer)
{
    print_tensors(cli, answer, "tensor", answer->tensors, answer->n_tensors);
    if (answer->n_gradients)
        print_tensors(cli, answer, "gradient of", answer->gradients, answer->n_gradients);
    if (answer->n_redistributions)
        print_redistributions(cli, answer);
    print_list(cli, "Inputs: ", answer->inputs, answer->n_inputs);
    print_list(cli, "Outputs: ", answer->outputs, answer->n_outputs);
    for (size_t i = 0; i < answer->n_symbols; i++)
        print_symbol(cli, answer->symbols[i]);
    print_list(cli, "Holds while: ", answer->guards, answer->n_guards);
    print_list(cli, "Without a rule, as recorded: ", answer->fallbacks, answer->n_fallbacks);
    sp_cli_print(cli, "%zu tensors, %s in %s\n", answer->n_tensors,
                 answer->cached ? "from the cache" : "inferred",
                 sp_seconds_text(sp_cli_arena(cli), answer->seconds));
}
