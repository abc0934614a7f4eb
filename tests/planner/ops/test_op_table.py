"""The table of ops, and each rule's meta, flops, aliasing and saved tensors, against PyTorch."""

import random
import re

import pytest
import torch
from op_cases import (
    ask_pytorch,
    ask_rules,
    assert_none,
    describe,
    overload,
    run,
    stored_cases,
    table,
    tensors_of,
)
from op_list import MANUAL, current_manual
from op_samples import functional_samples, samples
from op_values import draw_operands, leaves
from op_variants import variant
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

from support.samples import THOROUGH


@pytest.fixture(scope="module")
def answered():
    """Each sample with its rule's answer and operands to run it on."""
    cases = functional_samples()
    return list(zip(cases, ask_rules(cases), map(draw_operands, cases), strict=True))


def parameters(schema):
    """Names, types and defaults, as PyTorch reads them."""
    arguments = torch._C.parse_schema(schema).arguments
    return [(a.name, str(a.real_type), a.N, a.default_value, a.kwarg_only) for a in arguments]


def test_every_op_has_a_sample():
    """But for those that need CUDA or 8-bit floats, which test_attention_kernels.py has."""
    kernels = [f"dot_product_{name}_attention" for name in ("cudnn", "efficient", "flash")]
    elsewhere = [f"aten._scaled_{name}.default" for name in (*kernels, "mm")]
    assert sorted(op for op, cases in samples().items() if not cases) == elsewhere


def test_schemas_are_pytorchs():
    faults = []
    for op, row in table().items():
        theirs, ours = str(overload(op)._schema), f"a::b{row['schema']} -> ()"
        if row["twin"]:
            ours = re.sub(r"\(Tensor \w+", "(Tensor self", ours, count=1)
        if op == "aten.bernoulli.p":  # it shares its row with bernoulli_, which has a default
            ours = ours.replace("p=0.5", "p")
        if parameters(ours) != parameters(theirs):
            faults.append(f"{row['schema']} is not {theirs}")
    assert_none(faults)


def accuracy(cases):
    """The faults among valid cases, and among invalid ones, and how many there are of each."""
    faults, counts = {True: [], False: []}, {True: 0, False: 0}
    for case, answer in zip(cases, ask_rules(cases), strict=True):
        valid = "out" in case
        counts[valid] += 1
        if answer.get("out") != case.get("out"):
            faults[valid].append(f"{describe(case)}: {answer.get('out') or answer.get('error')}")
    return faults, counts


def assert_accurate(cases):
    faults, counts = accuracy(cases)
    print(f"wrong: {len(faults[True])} of {counts[True]} valid cases", end=", ")
    print(f"{len(faults[False])} of {counts[False]} invalid ones")
    assert len(faults[True]) <= 0.001 * counts[True], "\n".join(faults[True])
    assert len(faults[False]) <= 0.03 * counts[False], "\n".join(faults[False])


def test_meta_of_the_stored_cases():
    assert_accurate([case for case in stored_cases() if case["op"] in table()])


def test_meta_of_fresh_variants_of_the_stored_cases():
    rng = random.Random(1)
    seeds = [case for case in stored_cases() if "out" in case]
    variants = [variant(case, rng) for case in rng.sample(seeds, 2000)]
    assert_accurate([case | answer for case in variants if (answer := ask_pytorch(case))])


def test_meta_of_every_sample(answered):
    faults = []
    for case, answer, values in answered:
        assert values is not None, f"PyTorch refuses {describe(case)}"
        results = run(case, [leaf.clone() for leaf in leaves(case, values)])
        for result, meta in zip(results, answer.get("out", [{}] * len(results)), strict=True):
            if not agrees(result, meta):
                faults.append(f"{describe(case)}: {answer}")
    assert_none(faults)


def agrees(result, meta):
    if not isinstance(result, torch.Tensor):
        return meta == {"scalar": result}
    # -1 is a size that the data decides.
    shape = [b if a == -1 else a for a, b in zip(meta.get("shape", ()), result.shape, strict=False)]
    ours = (shape, f"torch.{meta.get('dtype')}", meta.get("requires_grad"))
    return ours == (list(result.shape), str(result.dtype), result.requires_grad)


def test_flops_are_those_that_pytorch_counts(answered):
    faults, counted = [], 0
    families = ("Matrix products", "Einsum", "Attention", "Convolutions", "Recurrent layers")
    for case, answer, values in answered:
        if table()[case["op"]]["family"] not in families:
            assert answer["flops"] == 0, describe(case)
            continue
        # On meta tensors, attention and recurrent layers run as the products that it counts.
        with FlopCounterMode(display=False) as counter:
            run(case, [value.to("meta") for value in values], "meta")
        counted += counter.get_total_flops() > 0
        if counter.get_total_flops() not in (0, answer["flops"]):
            faults.append(f"{describe(case)}: {answer['flops']}, not {counter.get_total_flops()}")
    assert_none(faults)
    assert counted > 40


def storage(tensor):
    return tensor.untyped_storage().data_ptr()


def test_views_are_those_that_share_memory(answered):
    faults = []
    for case, answer, values in answered:
        results = [r for r in run(case, values) if isinstance(r, torch.Tensor) and r.numel()]
        if not results or not values or case["op"].startswith(("aten.broadcast_t", "aten.meshg")):
            continue  # a rule can say only that its results are views of operand 0
        shares = storage(results[0]) == storage(values[0])
        dense = all(result.is_contiguous() for result in results)
        if shares != (answer["alias"] != "none") or (answer["alias"] == "view" and not dense):
            faults.append(f"{describe(case)}: {answer['alias']}")
    assert_none(faults)


def saved_by_autograd(case, values):
    """Which operands and results backward holds on to, and the bytes that it holds besides."""
    operands, held = [leaf.clone() for leaf in leaves(case, values)], {}

    def pack(tensor):
        held[storage(tensor)] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        results = [r for r in run(case, operands) if isinstance(r, torch.Tensor)]
    tensors = operands + results
    hidden = [t for address, t in held.items() if address not in map(storage, tensors)]
    flags = [storage(tensor) in held for tensor in tensors]
    return tensors, flags, sum(t.untyped_storage().nbytes() for t in hidden)


# PyTorch composes these of many kernels, and the rules only estimate what those keep.
ESTIMATED = re.compile(
    r"aten\.(lstm|gru|rnn_|linalg_(solve|det|svdvals|norm)|det|logdet|stft|quantile|cosine_|"
    r"instance_norm|ctc_loss|kl_div|hinge_|margin_|triplet_|take_along)"
)


def keeps_other_tensors(case):
    """Dropout is counted as accelerators run it, and these calls keep no operand as it is."""
    args = case["args"]
    drops = args.get("dropout_p") or (case["op"] == "aten.dropout.default" and args["train"])
    return drops or args.get("equation") == "ij,jk->i" or "s" in args or "repeats" in args


def test_saved_bytes_are_what_autograd_holds(answered):
    faults = []
    for case, answer, values in answered:
        if keeps_other_tensors(case) or not any(m.get("requires_grad") for m in answer["out"]):
            continue
        tensors, flags, hidden = saved_by_autograd(case, values)
        theirs = hidden + sum(t.nbytes for t, saved in zip(tensors, flags, strict=True) if saved)
        named = zip(tensors, answer["saved"], strict=True)
        ours = answer["hidden_bytes"] + sum(t.nbytes for t, saved in named if saved)
        factor = 3.5 if ESTIMATED.match(case["op"]) else 1.1
        if max(ours, theirs) > factor * min(ours, theirs) + 16:
            faults.append(
                f"{describe(case)}: {answer['saved']} + {answer['hidden_bytes']}, "
                f"not {flags} + {hidden}"
            )
    assert_none(faults)


def test_autocast_is_pytorchs_on_an_accelerator():
    """Of operands all float32, and all bfloat16: the dtype of the first result."""
    cases = [c for c in functional_samples() if any(m["dtype"] == "float64" for m in tensors_of(c))]
    if not THOROUGH:
        cases = random.Random(0).sample(cases, 60)
    faults = set()
    for given in ("float32", "bfloat16"):
        for case in cases:
            policy = table()[case["op"]]["autocast"]
            expected = {"lower": "bfloat16", "float32": "float32"}.get(policy, given)
            ours, theirs = fake_dtype(case, expected, False), fake_dtype(case, given, True)
            if ours and theirs and ours != theirs:
                faults.add(f"{case['op']} of {given} is {theirs}, not {ours}")
    assert_none(sorted(faults))


def fake_dtype(case, floats, autocast):
    def dtype_of(meta):
        return getattr(torch, meta["dtype"].replace("float64", floats))

    metas = tensors_of(case)
    torch.set_autocast_dtype("cuda", torch.bfloat16)
    torch.set_autocast_enabled("cuda", autocast)
    try:
        with FakeTensorMode():
            fakes = [torch.empty(m["shape"], dtype=dtype_of(m), device="cuda") for m in metas]
            return run(case, fakes, "cuda")[0].dtype
    except Exception:
        return None
    finally:
        torch.set_autocast_enabled("cuda", False)


def test_the_manual_lists_the_table():
    assert MANUAL.read_text() == current_manual(), "run tests/planner/ops/op_list.py"
