/* Recurrent layers. Each step needs the whole state of the one before, so only the batch splits. */
#include "daemon/planner/ops/builder.h"

/* A row's variant is its number of gates. */
enum { PLAIN = 1, GRU = 3, LSTM = 4 };

/* Each state, with the batch in dimension `dim`, gives a new one like it. Returns the first. */
static const sp_tensor *pass_states(sp_builder *b, const sp_tensor *x, int dim, int batch)
{
    int count = 1;
    sp_tensor *only = b->variant == LSTM ? NULL : sp_arg_at(b, 1);
    sp_tensor **states = only ? &only : sp_arg_tensors(b, "hx", &count);
    sp_require(b, only || count == 2, "hx must be the hidden state and the cell state");
    for (int i = 0; i < count; i++) {
        sp_require_rank(b, states[i], dim + 2, dim + 2);
        sp_require_same_dtype(b, states[i], x);
        sp_rule_match(b, states[i], dim, batch);
        sp_rule_output_like(b, states[i], x->dtype);
        sp_rule_save(states[i]);
    }
    return states[0];
}

/* Every matrix is applied once at each point of `steps`, and backward keeps the gates. */
static void use_weights(sp_builder *b, sp_tensor *const *weights, int count, sp_factor_set steps)
{
    double elements = 0;
    sp_size gates = sp_constant(0);
    for (int i = 0; i < count; i++) {
        if (!weights[i] || weights[i]->rank != 2)
            continue;
        elements += (double)sp_tensor_elements(b, weights[i], 0, 2).value;
        gates = sp_plus(b, gates, weights[i]->size[0]);
        sp_rule_save(weights[i]);
    }
    sp_rule_count_flops(b, steps);
    b->rule->flops *= elements;
    sp_rule_intermediate(b, steps | sp_only(sp_rule_factor(b, gates, SP_FACTOR_WHOLE)),
                         sp_dtype_bytes(b->outputs.items[0]->dtype));
    sp_rule_no_empty_shard(b, steps);
}

static void layer_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *y = sp_rule_output(b, x->dtype);
    sp_require_floating(b, x);
    sp_require_rank(b, x, 3, 3);
    const int batch_dim = !sp_arg_flag(b, "batch_first");
    for (int d = 0; d < 2; d++)
        sp_rule_carry(b, x, d, y, d == batch_dim ? SP_FACTOR_PASS : SP_FACTOR_WHOLE);
    const sp_factor_set steps = sp_rule_factors_of(y);
    const int batch = y->rule.dim[batch_dim].factor[0];
    const sp_tensor *hidden = pass_states(b, x, 1, batch);
    const sp_size directions = sp_constant(1 + sp_arg_flag(b, "bidirectional"));
    sp_require_size(b, hidden, 0, sp_times(b, directions, sp_arg_size(b, "num_layers")));
    sp_rule_extend(b, y, sp_times(b, directions, hidden->size[2]));
    int count;
    sp_tensor **weights = sp_arg_tensors(b, "params", &count);
    sp_require_rank(b, weights[0], 2, 2);
    sp_require_size(b, weights[0], 1, x->size[2]);
    use_weights(b, weights, count, steps);
    sp_rule_save(x);
    if (sp_arg_flag(b, "train") && sp_arg_real(b, "dropout") > 0)
        sp_rule_rewrite(b, SP_REWRITE_RANDOM, sp_only(batch));
}

static void cell_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *weights[] = {sp_arg_at(b, 2), sp_arg_at(b, 3)};
    sp_require_floating(b, x);
    sp_require_rank(b, x, 2, 2);
    const int batch = sp_rule_dim(b, x, 0, SP_FACTOR_PASS);
    const sp_size hidden = pass_states(b, x, 0, batch)->size[1];
    for (int i = 0; i < 2; i++) {
        sp_require_rank(b, weights[i], 2, 2);
        sp_require_size(b, weights[i], 0, sp_times(b, sp_constant(b->variant), hidden));
        sp_require_size(b, weights[i], 1, i ? hidden : x->size[1]);
    }
    use_weights(b, weights, 2, sp_only(batch));
    sp_rule_save(x);
}

#define LAYERS                                                                                     \
    "Tensor[] params, bool has_biases, int num_layers, float dropout, bool train, bool "           \
    "bidirectional, bool batch_first)"
#define CELL "Tensor w_ih, Tensor w_hh, Tensor? b_ih=None, Tensor? b_hh=None)"

static const sp_op_row rows[] = {
    {"lstm.input(Tensor input, Tensor[] hx, " LAYERS, layer_rule, LSTM},
    {"gru.input(Tensor input, Tensor hx, " LAYERS, layer_rule, GRU},
    {"rnn_tanh.input(Tensor input, Tensor hx, " LAYERS, layer_rule, PLAIN},
    {"rnn_relu.input(Tensor input, Tensor hx, " LAYERS, layer_rule, PLAIN},
    {"lstm_cell(Tensor input, Tensor[] hx, " CELL, cell_rule, LSTM, .autocast = SP_AUTOCAST_LOWER},
    {"gru_cell(Tensor input, Tensor hx, " CELL, cell_rule, GRU, .autocast = SP_AUTOCAST_LOWER},
    {"rnn_tanh_cell(Tensor input, Tensor hx, " CELL, cell_rule, PLAIN,
     .autocast = SP_AUTOCAST_LOWER},
    {"rnn_relu_cell(Tensor input, Tensor hx, " CELL, cell_rule, PLAIN,
     .autocast = SP_AUTOCAST_LOWER},
};
SP_FAMILY(recurrent, "Recurrent layers", rows);
