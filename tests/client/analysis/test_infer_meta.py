"""shardplan.infer_meta, against PyTorch at other sizes than it was asked about."""

import itertools

import pytest
import torch
from torch import nn

import shardplan
from shardplan import Meta, infer_meta

aten = torch.ops.aten


def assert_holds(function, args, answer, values):
    """Wherever the guards do. Returns how often that was."""
    names = sorted({s for a in args if isinstance(a, Meta) for s in a.shape if isinstance(s, str)})
    held = 0
    for sizes in itertools.product(values, repeat=len(names)):
        scope = dict(zip(names, sizes, strict=True))

        def shape_of(meta, scope=scope):
            return tuple(eval(str(size), {}, scope) for size in meta.shape)

        if all(eval(guard, {}, scope) for guard in answer.guards):
            real = function(
                *(
                    torch.ones(shape_of(a), dtype=a.dtype) if isinstance(a, Meta) else a
                    for a in args
                )
            )
            real = real if isinstance(real, tuple) else (real,)
            found = [(shape_of(meta), meta.dtype) for meta in answer.outputs]
            assert found == [(tuple(t.shape), t.dtype) for t in real], scope
            held += 1
    return held


@pytest.mark.parametrize(
    ("op", "args"),
    [
        (aten.linear, [Meta(["b", "k"]), Meta([16, 32])]),
        (aten.matmul, [Meta(["b", "k"]), Meta(["j", 5])]),
        (aten.add, [Meta(["b", 3], torch.int64), Meta([5, 3], torch.float16)]),
        (aten.view, [Meta(["b", 6]), [-1, 4]]),
        (aten.max, [Meta(["b", "k"]), 1]),
        (aten.slice.Tensor, [Meta(["b"]), 0, 0, 5]),
    ],
)
def test_an_ops_answer_holds_wherever_its_guards_do(op, args):
    assert assert_holds(op, args, infer_meta(op, args), [1, 2, 5, 6, 32, 48])


def test_unknown_sizes_become_symbols_and_an_output_is_an_operand():
    first = infer_meta("aten.linear", [Meta([-1, None]), torch.ones(16, 32, requires_grad=True)])
    assert first.outputs == (Meta(["u0", 16], requires_grad=True),) and "u1 == 32" in first.guards
    second = infer_meta(aten.cat, [[*first.outputs, Meta([None, 16])]])
    assert second.outputs[0].shape[0] in ("u0 + u1", "u1 + u0")
    assert infer_meta(aten.view, [Meta(["n", 6]), ["2*n", 3]]).outputs[0].shape == ("2*n", 3)
    with pytest.raises(shardplan.InputError, match=r"aten\.mm"):
        infer_meta(aten.mm, [Meta([None, 3]), Meta([4, 5])])


def test_an_op_on_a_mesh_gives_layouts():
    x, weight = Meta([8, 32], layout="RS0"), Meta([16, 32], layout="RS0")
    assert infer_meta(aten.linear, [x, weight], mesh=[4]).outputs[0].layout == "RR+P0"
    answer = infer_meta(aten.sort, [x], mesh=[4])
    assert answer.redistributions[0][:2] == ("operand 0", "RS0")
    with pytest.raises(shardplan.InputError, match="needs a mesh"):
        infer_meta(aten.relu, [x])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(32, 64)

    def forward(self, x, mask):
        hidden = self.up(x) * mask[..., None]
        return hidden.flatten(0, 1), hidden.argmax(-1)


def test_a_modules_answer_is_in_the_callers_symbols():
    model, args = Model(), [Meta(["b", "s", "k"]), Meta(["b", "t"], torch.bool)]
    answer = infer_meta(model, args, sizes={"k": 32})
    assert assert_holds(model, args, answer, [2, 5, 32]) == 9
    assert answer.tensors["up.weight"] == Meta([64, 32], requires_grad=True)

    args = [Meta([None, 4, 32], layout="S0RR"), Meta([-1, 4], torch.bool, layout="S0R")]
    hidden, _ = infer_meta(
        model.to("meta"), args, mesh=(2, 4), layouts={"up.weight": "S1R"}
    ).outputs
    assert (hidden.shape, hidden.layout, hidden.local_shape[1]) == (("4*u0", 64), "S0S1", 16)


def test_an_exports_symbols_can_be_bound():
    dynamic = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(nn.Linear(3, 5), (torch.ones(4, 3),), dynamic_shapes=dynamic)
    symbol, _ = infer_meta(program).outputs[0].shape
    assert infer_meta(program, sizes={symbol: 7}).outputs == (Meta([7, 5], requires_grad=True),)
