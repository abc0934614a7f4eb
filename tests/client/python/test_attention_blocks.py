"""Attention that is merged from blocks of keys equals attention to all of them."""

import itertools
import random
import types

import pytest
import torch

from shardplan.runtime import attention, attention_blocks, attention_kernels
from shardplan.runtime.attention_blocks import Backward, Forward
from shardplan.runtime.masks import Mask
from support.samples import THOROUGH


def seen_under(mask):
    distance = torch.arange(mask.keys) - torch.arange(mask.queries)[:, None]
    seen = ((distance >= mask.lowest) & (distance <= mask.highest))[None, None]
    if mask.key_mask is not None:
        seen = seen & mask.key_mask.cpu()[:, None, None]
    if mask.key_segments is not None:
        segments = mask.key_segments.cpu()
        seen = seen & (segments[:, None, :, None] == segments[:, None, None])
    return seen


def exactly(seen, q, k, v, scale, cap=None):
    """The result, and the logs of the rows' sums."""
    k, v = (t.repeat_interleave(q.shape[2] // t.shape[2], 2) for t in (k, v))
    scores = torch.einsum("bihd,bjhd->bhij", q, k) * (scale or q.shape[-1] ** -0.5)
    scores = (scores / cap).tanh() * cap if cap else scores
    sums = (scores.exp() * seen).sum(-1)
    weights = scores.exp() * seen / sums.where(sums > 0, 1)[..., None]
    return torch.einsum("bhij,bjhd->bihd", weights, v), sums.log()


def random_mask(rng, batch, device):
    queries = rng.randint(1, 30)
    keys = rng.choice([queries] * 3 + [rng.randint(1, 30)])
    band = (
        rng.choice([-queries, -queries, rng.randint(-queries, 2)]),
        rng.choice([0, 0, keys, rng.randint(-3, keys)]),
    )
    places = torch.arange(keys).expand(rng.choice([1, batch]), -1)
    starts = torch.randint(keys + 1, (len(places), 1))
    key_mask = rng.choice([None] * 3 + [places >= starts, torch.rand(places.shape) < 0.6])
    in_order = (torch.rand(places.shape) < rng.choice([0.05, 0.4])).cumsum(-1)
    segments = rng.choice([None] * 3 + [in_order, in_order, in_order % 2])
    vectors = [key_mask, *[segments if keys == queries else None] * 2]
    return Mask(queries, keys, *band, *[None if v is None else v.to(device) for v in vectors])


def random_shares(rng, length):
    """Lists of spans, out of order, which cover the sequence once."""
    ends = sorted({0, length, *rng.choices(range(length), k=rng.randint(0, 4))})
    spans = list(itertools.starmap(range, itertools.pairwise(ends)))
    rng.shuffle(spans)
    return [spans[at : at + 2] for at in range(0, len(spans), 2)]


def places(spans):
    return [*itertools.chain(*spans)]


def in_blocks(rng, mask, scoring, q, k, v, grad):
    kv = torch.cat([k, v], -1)
    y, for_q, for_kv = torch.zeros_like(grad), torch.zeros_like(q), torch.zeros_like(kv)
    key_shares = random_shares(rng, mask.keys)
    for spans in random_shares(rng, mask.queries):
        own = places(spans)
        forward = Forward(mask, scoring, q[:, own], spans, v)
        for keys in key_shares:
            forward.attend(kv[:, places(keys)], keys)
        y[:, own], sums = forward.finish()
        backward = Backward(mask, scoring, spans, q[:, own], y[:, own], grad[:, own], sums)
        for keys in key_shares:
            for_kv[:, places(keys)] += backward.attend(kv[:, places(keys)], keys)
        for_q[:, own] = backward.finish()
    return y, for_q, *for_kv.tensor_split([k.shape[-1]], -1)


def error_of(seed, device, dtype, caps=(None, None, 1.5)):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    batch, groups, value_width = rng.choice([1, 2]), rng.choice([1, 2, 4]), rng.choice([8, 8, 16])
    mask = random_mask(rng, batch, device)
    scoring = attention_kernels.Scoring(rng.choice([None, 0.2]), rng.choice(caps))
    shapes = (mask.queries, 4, 8), (mask.keys, groups, 8), (mask.keys, groups, value_width)
    given = [torch.randn(batch, *s).to(dtype) for s in (*shapes, (mask.queries, 4, value_width))]
    found = in_blocks(rng, mask, scoring, *[t.to(device) for t in given])
    leaves = [t.double().requires_grad_() for t in given[:3]]
    y, _ = exactly(seen_under(mask), *leaves, *scoring)
    expected = y, *torch.autograd.grad(y, leaves, given[3].double())
    pairs = zip(found, expected, strict=True)
    errors = torch.stack([(a.cpu() - b).abs().max() / (1 + b.abs().max()) for a, b in pairs])
    return float(errors.detach().nan_to_num(torch.inf).max())


SEEDS = range(3000 if THOROUGH else 120)


@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [
        ("cpu", torch.float64, 1e-12),
        ("cpu", torch.bfloat16, 3e-2),
        ("cuda", torch.float64, 1e-12),
        ("cuda", torch.float32, 1e-4),
        ("cuda", torch.bfloat16, 3e-2),
    ],
)
def test_merged_blocks_give_the_results_and_gradients(device, dtype, tolerance, monkeypatch):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    monkeypatch.setattr(attention, "QUERY_TILE", 6)
    for seed in SEEDS:
        assert error_of(seed, device, dtype) < tolerance, f"seed {seed}"


def share_of_gradients(seen, grad, q, k, v, y, sums, scale):
    """What a kernel computes from the result and the sums that it is given."""
    with torch.enable_grad():
        leaves = [t.detach().requires_grad_() for t in (q, k, v)]
        k, v = (t.repeat_interleave(q.shape[2] // t.shape[2], 2) for t in leaves[1:])
        scores = torch.einsum("bihd,bjhd->bhij", leaves[0], k) * (scale or q.shape[-1] ** -0.5)
        weights = (scores - sums[..., None]).exp() * seen
        pull = torch.einsum("bihd,bjhd->bhij", grad, v) - (grad * y).sum(-1).mT[..., None]
        return torch.autograd.grad((weights * pull).sum(), leaves)


def seen_by_flash(q, k, is_causal, window_size_left, window_size_right, **_):
    queries, keys = q.shape[1], k.shape[1]
    right = 0 if is_causal else window_size_right
    assert min(window_size_left or 0, right or 0) >= 0, "flash takes a negative size for none"
    lowest = -queries if window_size_left is None else keys - queries - window_size_left
    return seen_under(
        Mask(queries, keys, lowest, keys if right is None else keys - queries + right)
    )


def flash_forward(q, k, v, scale, **given):
    return exactly(seen_by_flash(q, k, **given), q, k, v, scale)


def flash_backward(grad, q, k, v, y, sums, scale, **given):
    return share_of_gradients(seen_by_flash(q, k, **given), grad, q, k, v, y, sums, scale)


def seen_by_efficient(query, key, bias, custom_mask_type, **_):
    assert query.shape[2] == key.shape[2], "it takes no grouped keys"
    queries, keys = query.shape[1], key.shape[1]
    seen = seen_under(Mask(queries, keys, -queries, {0: keys, 1: 0}[custom_mask_type]))
    return seen if bias is None else seen & (bias == 0)


def efficient_forward(value, scale, **given):
    y, sums = exactly(seen_by_efficient(**given), given["query"], given["key"], value, scale)
    return y, torch.nn.functional.pad(sums.nan_to_num(neginf=0), (0, -sums.shape[-1] % 32))


def efficient_backward(grad, value, out, logsumexp, scale, **given):
    assert logsumexp.shape[-1] % 32 == 0
    q, k, sums = given["query"], given["key"], logsumexp[..., : out.shape[1]]
    return *share_of_gradients(
        seen_by_efficient(**given), grad, q, k, value, out, sums, scale
    ), None


@pytest.mark.parametrize("has_flash", [True, False])
def test_cudas_kernels_are_told_the_masks_in_their_own_terms(has_flash, monkeypatch):
    """Against stand-ins that follow the kernels' documented conventions."""
    stand_ins = types.SimpleNamespace(
        _flash_attention_forward=flash_forward,
        _flash_attention_backward=flash_backward,
        _efficient_attention_forward=efficient_forward,
        _efficient_attention_backward=efficient_backward,
    )

    def cudas_kernels(q, value_width, scoring):
        flash = attention_kernels.Flash(scoring) if has_flash else None
        return flash, attention_kernels.Efficient(scoring)

    monkeypatch.setattr(attention, "QUERY_TILE", 6)
    monkeypatch.setattr(attention_kernels, "_aten", stand_ins)
    monkeypatch.setattr(attention_blocks, "choose_kernels", cudas_kernels)
    for seed in SEEDS[: len(SEEDS) // 2]:
        assert error_of(seed, "cpu", torch.float64, caps=[None]) < 1e-12, f"seed {seed}"
