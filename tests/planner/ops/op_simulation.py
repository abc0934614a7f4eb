"""Runs a strategy on every rank of a mesh, in one process, with the runtime's own code, and
compares it with the op on whole tensors. It knows layouts and rewrites, and no op."""

import collections
import functools
import itertools
from dataclasses import dataclass

import torch
from op_cases import run, tensors_of
from op_values import leaves

from shardplan.layout import Layout, Position
from shardplan.runtime.call import Rank
from shardplan.runtime.strategy import bind_strategy
from shardplan.v1 import plan_pb2

_REDUCTIONS = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}
# Of the largest element, by the bytes of the narrowest float in the call.
_TOLERANCES = {2: 0.06, 4: 2e-4, 8: 1e-9}


class Reference:
    """The op on whole tensors: its results, and its gradients for random ones of the results."""

    def __init__(self, case, values):
        self.case, self.values = case, values
        self.generator = torch.Generator().manual_seed(0)
        sources = leaves(case, values)
        self.operands = [source.clone() for source in sources]
        self.results = [r for r in run(case, self.operands) if isinstance(r, torch.Tensor)]
        self.seeds = [self.noise(r) if r.requires_grad else None for r in self.results]
        try:
            self.gradients = _gradients(self.results, self.seeds, sources)
        except RuntimeError:  # PyTorch has no derivative for it
            self.seeds, self.gradients = [None] * len(self.results), [None] * len(sources)
        floats = [t for t in values + self.results if t.is_floating_point() or t.is_complex()]
        self.tolerance = _TOLERANCES[min((t.real.element_size() for t in floats), default=8)]

    def noise(self, like):
        return torch.randn(like.shape, generator=self.generator).to(like.dtype)


def _gradients(results, seeds, sources):
    pairs = [(r, seed) for r, seed in zip(results, seeds, strict=True) if seed is not None]
    wanted = [source for source in sources if source.requires_grad]
    if not pairs or not wanted:
        return [None] * len(sources)
    outputs, output_gradients = zip(*pairs, strict=True)
    found = iter(torch.autograd.grad(outputs, wanted, output_gradients, materialize_grads=True))
    return [next(found) if source.requires_grad else None for source in sources]


@functools.cache
def _positions(mesh):
    return [Position(mesh, at) for at in itertools.product(*map(range, mesh))]


def _deal(whole, text, mesh, reference):
    """Each rank's local tensor. A partial sum is dealt as random terms."""
    if text == "*":  # the op must not care
        return [whole.flatten()[:0]] * len(_positions(mesh))
    layout = Layout.parse(text)
    terms = {}
    if layout.partials:
        assert {kind for _, kind in layout.partials} == {"sum"}
        first, *others = itertools.product(*(range(mesh[axis]) for axis in layout.partial_axes))
        terms = {at: reference.noise(whole) for at in others}
        terms[first] = whole - sum(terms.values())
    return [
        layout.shard(terms.get(tuple(p.coordinates[a] for a in layout.partial_axes), whole), p)
        for p in _positions(mesh)
    ]


def _strided(shard):
    """As a slice of a larger tensor is: its rows lie apart."""
    return torch.cat([shard, shard], -1)[..., : shard.shape[-1]] if shard.dim() > 1 else shard


class _Waiting(Exception):
    """A rank has reached an all-reduce whose result is not known yet."""


@dataclass
class Outcome:
    operands: list
    results: list
    gradients: list
    forward_exchanges: int


def _run_ranks(work, mesh):
    """Runs work(position, all_reduce) on every rank. Ranks stop at their first unanswered
    all-reduce, and start again once it is answered. Returns results and (axes, bytes) of each."""
    positions, answers, exchanges = _positions(mesh), [], []
    while True:
        outcomes = {}
        for position in positions:
            known = iter(answers)

            def all_reduce(tensor, axes, kind, known=known, position=position):
                if (answer := next(known, None)) is None:
                    raise _Waiting(tensor.detach().clone(), tuple(sorted(axes)), kind)
                return answer[position].clone()

            try:
                outcomes[position] = work(position, all_reduce)
            except _Waiting as waiting:
                outcomes[position] = waiting
        waiting = {p: o.args for p, o in outcomes.items() if isinstance(o, _Waiting)}
        if not waiting:
            return list(outcomes.values()), exchanges
        assert len(waiting) == len(positions), "only some ranks reach an all-reduce"
        ((axes, kind),) = {request[1:] for request in waiting.values()}
        groups = {p: [waiting[q][0] for q in p.group(axes)] for p in positions}
        assert all(len({t.shape for t in group}) == 1 for group in groups.values())
        answers.append({p: functools.reduce(_REDUCTIONS[kind], g) for p, g in groups.items()})
        size = positions[0].group_size(axes)
        held = sum(request[0].nbytes for request in waiting.values())
        exchanges.append((axes, 2 * (size - 1) * held // size))


def simulate(reference, listed, mesh):
    """Each rank's Outcome, and the all-reduces that they made."""
    strategy = plan_pb2.Strategy()
    strategy.CopyFrom(listed.strategy)
    strategy.outputs[:] = listed.computed_outputs
    shapes = [[tuple(t.shape) for t in ts] for ts in (reference.values, reference.results)]
    operands = [
        _deal(value, text, mesh, reference)
        for value, text in zip(reference.values, strategy.inputs, strict=True)
    ]
    seeds = [
        None if seed is None else _deal(seed, text, mesh, reference)
        for seed, text in zip(reference.seeds, listed.output_gradients, strict=True)
    ]

    def work(position, all_reduce):
        at, calls = _positions(mesh).index(position), []
        rank = Rank(position, lambda *request: calls.append(request) or all_reduce(*request))
        sources = leaves(reference.case, [dealt[at].contiguous() for dealt in operands])
        given = [
            _strided(source) if "S" in text else source
            for source, text in zip(sources, strategy.inputs, strict=True)
        ]
        results = list(bind_strategy(strategy, *shapes, rank)(given))
        forward_exchanges = len(calls)
        for result, dealt in zip(results, seeds, strict=True):
            assert dealt is None or result.requires_grad, "a rank would skip its backward"
            assert dealt is None or result.shape == dealt[at].shape, "a result has a wrong shape"
        gradients = _gradients(results, [dealt and dealt[at] for dealt in seeds], sources)
        return Outcome(sources, results, gradients, forward_exchanges)

    return _run_ranks(work, mesh)


def join(locals_, text, mesh):
    """Each rank's local tensor once the pending reductions are made."""
    joined = dict(zip(_positions(mesh), (t.detach() for t in locals_), strict=True))
    for axis, kind in Layout.parse(text).partials:
        groups = {p: [joined[q] for q in p.group([axis])] for p in joined}
        joined = {p: functools.reduce(_REDUCTIONS[kind], group) for p, group in groups.items()}
    return joined


def _compare(what, locals_, text, whole, mesh, tolerance):
    """With no tolerance, only shapes and dtypes."""
    layout, whole = Layout.parse(text), whole.detach()
    for position, local in join(locals_, text, mesh).items():
        expected = layout.shard(whole, position)
        assert (local.shape, local.dtype) == (expected.shape, expected.dtype), (
            f"{what} is {local.dtype}{list(local.shape)} on rank {position.coordinates}"
        )
        if tolerance is None or torch.equal(local, expected):
            continue
        assert local.is_floating_point() or local.is_complex(), f"{what} differs"
        scale = 1 + float(whole.abs().nan_to_num(0, 0, 0).max())
        assert torch.allclose(local, expected, 0, tolerance * scale, True), f"{what} differs"


def _check_random(outcomes, text, mesh):
    """Replicas draw the same numbers."""
    layout, drawn = Layout.parse(text), collections.defaultdict(list)
    for position, outcome in zip(_positions(mesh), outcomes, strict=True):
        shard = tuple(position.coordinates[axis] for axis in layout.split_axes)
        drawn[shard].append(outcome.results[0])
    for first, *replicas in drawn.values():
        assert all(torch.equal(first, other) for other in replicas), "replicas drew differently"


def _check_exchanges(strategy, outcomes, made, has_backward):
    forward = outcomes[0].forward_exchanges
    priced = [strategy.exchanges, strategy.backward_exchanges if has_backward else []]
    for steps, counted in zip(priced, (made[:forward], made[forward:]), strict=True):
        listed = [(tuple(step.axes), step.bytes) for step in steps]
        assert listed == counted, f"the all-reduces priced are {listed}, but it makes {counted}"
    assert strategy.sync or not made


def check_strategy(reference, listed, mesh):
    """Raises if any rank's results, gradients, writes or traffic are not what they should be."""
    strategy = listed.strategy
    outcomes, exchanges = simulate(reference, listed, mesh)
    is_random = any(rewrite.kind == plan_pb2.Rewrite.RANDOM for rewrite in strategy.rewrites)
    tolerance = None if is_random or "empty" in strategy.op else reference.tolerance
    for i, (whole, text) in enumerate(zip(reference.results, listed.computed_outputs, strict=True)):
        _compare(f"result {i}", [o.results[i] for o in outcomes], text, whole, mesh, tolerance)
    if is_random:
        _check_random(outcomes, listed.computed_outputs[0], mesh)
    for i, meta in enumerate(tensors_of(reference.case)):
        whole, text = reference.gradients[i], listed.input_gradients[i]
        if whole is not None and text != "*":
            locals_ = [outcome.gradients[i] for outcome in outcomes]
            _compare(f"gradient {i}", locals_, text, whole, mesh, tolerance)
        else:
            assert whole is None or not whole.any(), f"gradient {i} has no layout"
        if not meta["requires_grad"] and strategy.inputs[i] != "*":  # the op may have written it
            locals_ = [outcome.operands[i] for outcome in outcomes]
            whole = reference.operands[i]
            _compare(f"operand {i}", locals_, strategy.inputs[i], whole, mesh, tolerance)
    _check_exchanges(strategy, outcomes, exchanges, any(s is not None for s in reference.seeds))
