"""Small calls that other planners and runtimes have got wrong, with their right values."""

import pytest
import torch
from op_graphs import flattened, list_strategies, summed
from op_samples import c, call, f, given
from op_simulation import Reference, check_strategy, join, simulate
from op_values import draw_operands


@pytest.fixture
def run_as(daemon):
    """Checks the strategy with these input layouts; returns it and each rank's outcome."""

    def run(case, mesh, *inputs, make_operand=summed):
        reference = Reference(case, draw_operands(case))
        listed = list_strategies(daemon, reference, mesh, make_operand)
        (chosen, *_) = [each for each in listed if tuple(each.strategy.inputs) == inputs]
        check_strategy(reference, chosen, mesh)
        return chosen.strategy, simulate(reference, chosen, mesh)[0]

    return run


@pytest.fixture
def input_layouts(daemon):
    def listed(case, mesh):
        strategies = list_strategies(daemon, Reference(case, draw_operands(case)), mesh)
        return [each.strategy.inputs[0] for each in strategies]

    return listed


def floats(values):
    return given(values, "float64", requires_grad=True)


def whole_result(strategy, outcomes, mesh, result=0):
    """A result that is whole or partial, as every rank has it in the end."""
    joined = join([each.results[result] for each in outcomes], strategy.outputs[result], mesh)
    first, *others = (tensor.tolist() for tensor in joined.values())
    assert all(other == first for other in others)
    return first


def test_a_rank_with_an_empty_shard_finishes(run_as):
    _, outcomes = run_as(call("relu", f(5, 3)), (4,), "S0R")
    assert [len(each.results[0]) for each in outcomes] == [2, 2, 1, 0]


def test_a_view_never_gets_half_a_head(input_layouts):
    view = call("view", f(4, 16), [4, 2, 8])
    assert "RS0" in input_layouts(view, (2,))
    assert "RS0" not in input_layouts(view, (4,))


def test_a_split_sequence_passes_through_flattening_and_a_product(run_as):
    numbers = torch.arange(48.0).view(2, 6, 4).tolist()
    flat, outcomes = run_as(call("view", floats(numbers), [12, 4]), (2,), "RS0R")
    assert (outcomes[0].results[0][:, 0] / 4).tolist() == [0, 1, 2, 6, 7, 8]
    rows = flat.outputs[0]
    product, _ = run_as(call("mm", f(12, 4), f(4, 4)), (2,), rows, "RR", make_operand=flattened)
    back, _ = run_as(call("view", f(12, 4), [2, 6, 4]), (2,), product.outputs[0])
    assert back.outputs == ["RS0R"]
    assert not (flat.sync or product.sync or back.sync)


@pytest.mark.parametrize(
    ("ranks", "rows"), [(2, [0, 1, 2, 3, 8, 9, 12, 13]), (4, [0, 1, 8, 12])], ids=["2", "4"]
)
def test_a_fused_weight_is_split_section_by_section(run_as, ranks, rows):
    split = call("split_with_sizes", floats([float(row) for row in range(16)]), [8, 4, 4])
    strategy, outcomes = run_as(split, (ranks,), "S0{8+4+4}")
    assert torch.cat(outcomes[0].results).tolist() == rows
    assert strategy.outputs == ["S0"] * 3


def test_a_partial_sum_may_be_scaled_but_not_shifted_or_clipped(input_layouts):
    assert "R+P0" in input_layouts(call("mul.Tensor", f(4), 2), (2,))
    assert "R+P0" not in input_layouts(call("add.Tensor", f(4), 5), (2,))
    assert "R+P0" not in input_layouts(call("relu", f(4)), (2,))


def test_bias_is_added_once_when_k_is_split(run_as):
    product = call("addmm", floats([5.0]), floats([[1.0, 2, 3, 4]]), floats([[1.0]] * 4))
    assert whole_result(*run_as(product, (2,), "R", "RS0", "S0R"), (2,)) == [[15]]


@pytest.mark.parametrize("ranks", [2, 4])
def test_a_mean_counts_all_shards(run_as, ranks):
    mean = call("mean", floats([1.0, 2, 3, 4, 10]))
    assert whole_result(*run_as(mean, (ranks,), "S0"), (ranks,)) == pytest.approx(4)


def test_a_loss_divides_by_the_rows_that_count_on_all_ranks(run_as):
    scores = floats([[-loss] for loss in (1.0, 2, 2, 7, 9, 9)])
    loss = call("nll_loss_nd", scores, given([0, 0, 0, 0, -100, -100]))
    assert whole_result(*run_as(loss, (2,), "S0R", "S0"), (2,)) == pytest.approx(3)


def test_the_index_of_a_maximum_is_global(run_as):
    ran = run_as(call("max.dim", floats([1.0, 2, 9, 3]), 0), (2,), "S0")
    assert [whole_result(*ran, (2,), result) for result in (0, 1)] == [9, 2]


def test_a_depthwise_convolution_splits_its_groups_without_traffic(run_as):
    convolution = call("conv1d", f(2, 8, 10), f(8, 1, 3), groups=8)
    strategy, outcomes = run_as(convolution, (2,), "RS0R", "S0RR")
    assert (strategy.outputs, strategy.sync) == (["RS0R"], False)
    assert outcomes[0].results[0].shape == (2, 4, 8)


def test_dropout_has_one_mask_for_replicas_and_another_for_each_shard(run_as):
    _, outcomes = run_as(call("dropout", floats([[1.0] * 8] * 4), 0.5, True), (2, 2), "S0R")
    masks = [each.results[0].tolist() for each in outcomes]
    assert masks[0] == masks[1] != masks[2] == masks[3]
    assert {value for mask in masks for row in mask for value in row} == {0, 2}


def test_a_channel_is_dropped_on_all_ranks_that_hold_a_part_of_it(run_as):
    ones = floats(torch.ones(4, 8, 2).tolist())
    _, outcomes = run_as(call("feature_dropout", ones, 0.5, True), (2, 2), "S0RS1")
    masks = [each.results[0].tolist() for each in outcomes]
    assert masks[0] == masks[1] != masks[2] == masks[3]


def test_shards_of_a_random_tensor_differ(run_as):
    _, outcomes = run_as(call("rand_like", c(4, 8)), (2, 2), "S0S1")
    assert len({str(each.results[0].tolist()) for each in outcomes}) == 4


def test_batch_norm_uses_the_statistics_of_the_whole_batch(run_as):
    x = floats([[0.0], [2.0], [10.0], [12.0]])
    norm = call("_native_batch_norm_legit.no_stats", x, None, None, True, 0.1, 0.0)
    ran = run_as(norm, (2,), "S0R")
    assert whole_result(*ran, (2,), 1) == [6]
    assert whole_result(*ran, (2,), 2) == pytest.approx([26**-0.5])
    assert ran[0].name.endswith("WITH SYNC_BN")
