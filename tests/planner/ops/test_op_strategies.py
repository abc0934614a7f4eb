"""Every strategy that the rules derive, run on simulated ranks and compared with PyTorch."""

import random

import pytest
import torch
from op_cases import ask_rules, assert_none, describe, stored_cases, table
from op_graphs import flattened, fused, list_strategies, summed
from op_samples import ELEMENTWISE_FAMILIES, X, call, f, functional_samples, samples
from op_simulation import Reference, check_strategy
from op_values import draw_operands

from support.samples import THOROUGH

WHOLE = """
    _assert_tensor_metadata sym_numel sym_size.int scalar_tensor randperm diag trace
    median prod ctc_loss.IntList masked_scatter masked_select nonzero nonzero_numpy where argwhere
    bincount _unique2 repeat_interleave.Tensor"""


def check_cases(daemon, cases, mesh, make_operand=summed, keep=lambda listed: listed):
    """Returns how many strategies ran."""
    faults, count = [], 0
    for case in cases:
        values = draw_operands(case)
        reference = values is not None and Reference(case, values)
        if not reference or not reference.results:
            continue
        doing = "listing"
        try:
            for listed in keep(list_strategies(daemon, reference, mesh, make_operand)):
                count, doing = count + 1, f"{listed.strategy.inputs} to {listed.strategy.outputs}"
                check_strategy(reference, listed, mesh)
        except Exception as error:
            faults.append(f"{describe(case)}, {doing}: {' '.join(str(error).split())[:200]}")
    assert_none(faults)
    print(f"{count} strategies on {mesh}")
    return count


def some(count):
    """A seeded choice among each op's strategies; all of them in a thorough run."""
    rng = random.Random(0)
    return lambda listed: listed if THOROUGH else rng.sample(listed, min(len(listed), count))


def structured_samples():
    """All but those elementwise ops that share their rule with many others."""
    return [
        case
        for case in functional_samples()
        if table()[case["op"]]["family"] not in ELEMENTWISE_FAMILIES
        or len(samples()[case["op"]]) > 1
    ]


def test_every_strategy_on_one_axis_with_uneven_and_empty_shards(daemon):
    assert check_cases(daemon, functional_samples(), (4,)) > 2000


def test_every_strategy_of_factors_that_must_split_evenly(daemon):
    assert check_cases(daemon, structured_samples(), (2,)) > 1500


@pytest.mark.parametrize("mesh", [(2, 2), (3, 2), (2, 1, 3)] if THOROUGH else [(2, 2)], ids=str)
def test_strategies_on_several_axes(daemon, mesh):
    assert check_cases(daemon, structured_samples(), mesh, keep=some(4)) > 1000


@pytest.mark.parametrize("mesh", [(2,), (2, 2), (3,)] if THOROUGH else [(2,)], ids=str)
@pytest.mark.parametrize("make_operand", [flattened, fused])
def test_strategies_that_split_inner_factors_and_sections(daemon, make_operand, mesh):
    def inner(listed):
        return [s for s in listed if "{" in "".join([*s.strategy.inputs, *s.strategy.outputs])]

    assert check_cases(daemon, structured_samples(), mesh, make_operand, inner) > 0


def test_strategies_of_the_stored_cases(daemon):
    cases = [
        case
        for case in stored_cases()
        if "out" in case and case["op"] in table() and not table()[case["op"]]["twin"]
    ]
    # With random offsets, the kernel leaves rows unwritten.
    cases = [case for case in cases if case["op"] != "aten._grouped_mm.default"]
    cases = cases if THOROUGH else random.Random(0).sample(cases, 300)
    assert check_cases(daemon, cases, (2,)) > 300


def test_only_ops_that_need_everything_whole_have_one_strategy():
    cases = functional_samples()
    splittable = {
        case["op"] for case, rule in zip(cases, ask_rules(cases), strict=True) if rule["splits"]
    }
    whole = {case["op"] for case in cases} - splittable
    assert {op.removeprefix("aten.").removesuffix(".default") for op in whole} == set(WHOLE.split())


def drop_rewrites(listed):
    del listed.strategy.rewrites[:]


def forget_partial_result(listed):
    listed.computed_outputs[0] = listed.computed_outputs[0].partition("+")[0]


def forget_partial_gradient(listed):
    listed.input_gradients[1] = listed.input_gradients[1].partition("+")[0]


def forget_exchange(listed):
    del listed.strategy.backward_exchanges[:]


@pytest.mark.parametrize(
    ("case", "operand", "spoil", "complaint"),
    [
        (call("addmm", f(7), X, f(6, 7)), "S0R", drop_rewrites, "result 0 differs"),
        (call("mean", X), "S0R", drop_rewrites, "result 0 differs"),
        (call("tril", X), "S0R", drop_rewrites, "result 0 differs"),
        (call("mm", X, f(6, 7)), "S0R", forget_partial_result, "result 0 differs"),
        (call("mm", X, f(6, 7)), "RR", forget_partial_gradient, "gradient 1 differs"),
        (call("softmax.int", X, 0), "S0R", forget_exchange, "all-reduces priced"),
    ],
)
def test_a_wrong_strategy_is_caught(daemon, case, operand, spoil, complaint):
    reference = Reference(case, draw_operands(case))
    listed = next(
        each
        for each in list_strategies(daemon, reference, (2,))
        if each.strategy.inputs[-1] == operand and "S" in "".join(each.strategy.inputs)
    )
    check_strategy(reference, listed, (2,))
    spoil(listed)
    with pytest.raises(AssertionError, match=complaint):
        check_strategy(reference, listed, (2,))


torch.library.define("tests::gated_linear", "(Tensor x, Tensor w, Tensor bias) -> Tensor")


@torch.library.impl("tests::gated_linear", "CompositeImplicitAutograd")
def gated_linear(x, w, bias):
    return x @ (w[: len(w) // 2] * w[len(w) // 2 :].sigmoid()).T + bias


def test_strategies_of_a_users_rule(daemon):
    case = {"op": "tests.gated_linear.default"}
    case["args"] = {"x": f(3, 5, 6), "w": f(14, 6), "bias": f(7)}
    reference = Reference(case, draw_operands(case))
    listed = list_strategies(daemon, reference, (2, 2), rule="... k, (2 n) k, +n -> ... n")
    for each in listed:
        check_strategy(reference, each, (2, 2))
    assert {"RRS0+P1", "S0S1R", "RRR+P01"} <= {each.strategy.outputs[0] for each in listed}
