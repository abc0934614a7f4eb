"""Attention under masks that are built in many ways: those that models use, and near misses."""

import random

import torch
from torch import nn
from torch.nn import functional

HEADS, WIDTH = 4, 8
LEAST = torch.finfo(torch.float32).min


class Places:
    """What a mask is built from. `padding` and `positions` are batch x keys."""

    def __init__(self, choose, queries, padding, positions):
        self.choose, self.padding, self.positions = choose, padding, positions
        self.queries, (self.batch, self.keys) = queries, padding.shape
        self.i = choose([lambda x: x[:, None], lambda x: x.view(-1, 1), lambda x: x[None].t()])(
            self.count(queries)
        )
        self.j = choose([lambda x: x[None], lambda x: x.expand(queries, -1), lambda x: x])(
            self.count(self.keys)
        )

    def count(self, size):
        return self.choose(
            [
                lambda: torch.arange(size),
                lambda: torch.arange(3, size + 3) - 3,
                lambda: torch.arange(size + 2)[2:] - 2,
                lambda: (5 - torch.arange(0, -size, -1) - 5).clone(),
            ]
        )()

    def ones(self, dtype=torch.bool):
        return torch.ones(self.queries, self.keys, dtype=dtype)

    def ends(self, vector):
        """Its element for each query, and for each key."""
        if self.choose([True, False]):
            return vector[:, None, :, None], vector[:, None, None, :]
        rows = torch.arange(self.batch)[:, None, None, None]
        return vector[rows, self.i], vector[rows, self.j]

    def documents(self, positions=None, step=1):
        positions = self.positions if positions is None else positions
        return (positions.diff(prepend=positions[:, :1] - 1) != step).cumsum(-1)

    def same(self, vector):
        return torch.eq(*self.ends(vector))

    def behind(self, vector):
        return torch.sub(*self.ends(vector))

    def in_order(self):
        return torch.arange(self.keys)[None].expand(self.batch, -1)


# Each takes Places and a small number.
BANDS = [
    lambda p, n: p.j <= p.i,
    lambda p, n: p.ones().tril(),
    lambda p, n: p.j <= p.i + n,
    lambda p, n: p.i - n > p.j,
    lambda p, n: ~(p.j > p.i + p.keys - p.queries),
    lambda p, n: p.j > p.i - 3 - abs(n),
    lambda p, n: (p.i - p.j < n).logical_not(),
    lambda p, n: ~((p.j >= p.i + n) | (p.j < p.i - 4)),
    lambda p, n: (p.i - p.j).abs() <= n,
    lambda p, n: (p.i - p.j).abs() < n + 3,
    lambda p, n: p.ones().triu(n),
    lambda p, n: ~p.ones().triu(n),
    lambda p, n: p.ones(torch.float32).tril(n).bool(),
    lambda p, n: p.ones(torch.int64).tril(n) == 0,
    lambda p, n: torch.ones(p.keys, p.queries, dtype=torch.bool).tril(n).t(),
    lambda p, n: torch.ones(p.queries + 3, p.keys + 1).tril(n)[3:, 1:] != 0,
    lambda p, n: p.ones().masked_fill(p.j > p.i + n, False),
    lambda p, n: p.ones() & (p.i >= 0),
]
PADDINGS = [
    lambda p, n: p.padding.bool()[:, None, None, :],
    lambda p, n: p.padding[:, None, None, :] == 0,
    lambda p, n: p.padding.bool()[torch.arange(p.batch)[:, None, None, None], p.j],
    lambda p, n: ~(p.positions > n).view(p.batch, 1, 1, -1),
    lambda p, n: torch.arange(p.keys) > n,
]
# For as many queries as keys.
SEGMENTS = [
    lambda p, n: p.same(p.documents()),
    lambda p, n: p.same(p.positions // 2),
    lambda p, n: ~torch.ne(*p.ends(p.padding)),
    lambda p, n: p.same(p.documents(p.in_order())),
    lambda p, n: p.same(p.documents(p.in_order() * 2)),
    lambda p, n: (p.behind(p.positions) >= n) & p.same(p.documents()),
    lambda p, n: p.same(p.documents()) & (p.behind(p.positions) < n + 3),
]
NEAR_MISSES = [
    lambda p, n: p.j <= 2 * p.i,
    lambda p, n: p.j + p.i <= 6 + n,
    lambda p, n: p.j != p.i + n,
    lambda p, n: (p.j <= p.i) | (p.j < 3),
    lambda p, n: (p.j <= p.i) ^ (p.j <= p.i - 3),
    lambda p, n: ~((p.j <= p.i) & (p.j > p.i - 3)),
    lambda p, n: (p.i - p.j).abs() > 1,
    lambda p, n: p.j // 2 <= p.i // 2,
    lambda p, n: p.j <= p.i + 0.5 * n,
    lambda p, n: p.j <= p.i + torch.arange(p.batch)[:, None, None, None],
    lambda p, n: p.j <= p.i + torch.arange(HEADS)[:, None, None],
    lambda p, n: p.j <= torch.add(p.i, 1, alpha=2) - torch.sub(p.i, p.i, alpha=2),
    lambda p, n: (p.j + 125).to(torch.int8) <= (p.i + 125).to(torch.int8),
    lambda p, n: (p.j.int() + (2**31 - 4)) <= (p.i.int() + (2**31 - 4)),
    lambda p, n: p.j <= torch.arange(p.queries)[p.i - 1],
    lambda p, n: p.ones().tril().flip(-1),
    lambda p, n: ~p.ones().tril().triu(-2),
    lambda p, n: torch.ones(p.keys, p.queries, dtype=torch.bool).tril().view(p.queries, p.keys),
    lambda p, n: torch.ones(2 * p.queries, p.keys, dtype=torch.bool).tril()[::2],
    lambda p, n: torch.full((p.queries, p.keys), 0.5).tril().long().bool(),
    lambda p, n: p.ones().masked_fill(p.j > p.i, True) & (p.i >= 1),
    lambda p, n: written(p.ones().tril()),
    lambda p, n: p.padding.bool()[torch.arange(p.batch)[:, None, None, None] * 0, p.j] & p.ones(),
    lambda p, n: p.padding.bool()[:, None, None, :] | (p.j == p.i),
]
SQUARE_NEAR_MISSES = [
    lambda p, n: p.behind(p.positions) >= 0,
    lambda p, n: p.padding.bool()[:, None, :, None] & p.ones(),
    lambda p, n: p.same(p.documents()) | (p.behind(p.positions) >= 0),
    lambda p, n: ~p.same(p.documents()) & (p.behind(p.positions) >= 0),
    lambda p, n: p.same(p.documents(step=0)) & (p.behind(p.positions) > 0),
    lambda p, n: p.same(p.documents()) & (p.behind(p.positions.flip(-1)) >= 0),
    lambda p, n: p.same(p.documents()) & (p.ends(p.positions)[1] <= p.i),
    lambda p, n: p.documents()[:, None, :, None] == p.positions[:, None, None, :],
    lambda p, n: p.same(p.positions / p.padding * p.padding),
]
ADDITIVE = [
    lambda seen: torch.zeros(seen.shape).masked_fill(~seen, -torch.inf),
    lambda seen: torch.where(seen, 0.0, -torch.inf),
    lambda seen: torch.full(seen.shape, -torch.inf).masked_fill_(seen, 0),
]
# A query that sees no key weighs all alike under the first, and the others hide nothing.
WEAK = [
    lambda seen: torch.where(seen, torch.zeros(()), LEAST),
    lambda seen: torch.where(seen, 0.0, -3.0),
    lambda seen: seen.float(),
    lambda seen: torch.full(seen.shape, -2.0).triu(1),
]
# From batch x length x groups x width.
REPEATS = [
    lambda x, n: x.transpose(1, 2).repeat_interleave(n, 1),
    lambda x, n: x.repeat_interleave(n, 2).transpose(1, 2).contiguous(),
    lambda x, n: x.transpose(1, 2)[:, :, None].expand(-1, -1, n, -1, -1).flatten(1, 2),
    lambda x, n: x.unsqueeze(3).expand(-1, -1, -1, n, -1).flatten(2, 3).permute(0, 2, 1, 3),
]
# These put the heads in another order than enable_gqa does.
TILINGS = [
    lambda x, n: x.transpose(1, 2).repeat(1, n, 1, 1),
    lambda x, n: x.transpose(1, 2)[:, None].expand(-1, n, -1, -1, -1).flatten(1, 2),
]


def written(mask):
    mask[:, 0] = False
    return mask


class Layer(nn.Module):
    """`parts` are the conditions that the mask has, which with `is_plain` must be recognised."""

    def __init__(self, seed, parts, is_plain):
        super().__init__()
        self.seed, self.parts, self.is_plain = seed, parts, is_plain
        self.query = nn.Linear(WIDTH, HEADS * WIDTH)
        self.key, self.value = (nn.Linear(WIDTH, 2 * WIDTH) for _ in range(2))
        drawn = random.Random(seed)
        self.forms = [None] * len(ADDITIVE) + ADDITIVE + ([] if is_plain else WEAK)
        self.repeat = drawn.choice(REPEATS + ([] if is_plain else TILINGS))
        self.picks = [drawn.randrange(1 << 20) for _ in range(64)]

    def forward(self, x, memory, padding, positions):
        picks = iter(self.picks)

        def choose(options):
            return options[next(picks) % len(options)]

        places = Places(choose, x.shape[1], padding, positions)
        mask = places.ones()
        for part in self.parts:
            mask = mask & part(places, choose(range(-2, 3)))
        if form := choose(self.forms):
            mask = form(mask).to(x.dtype)
        q = self.query(x).unflatten(-1, (HEADS, WIDTH)).transpose(1, 2)
        k, v = (self.repeat(f(memory).unflatten(-1, (2, WIDTH)), 2) for f in (self.key, self.value))
        return functional.scaled_dot_product_attention(q, k, v, mask)


class Layers(nn.Module):
    """Side by side: every kind of condition once, with others drawn to go with it."""

    def __init__(self, seed, *, square, share=1.0):
        super().__init__()
        drawn, layers = random.Random(seed), []
        segments = SEGMENTS if square else []
        misses = NEAR_MISSES + (SQUARE_NEAR_MISSES if square else [])
        for part in [*BANDS, *PADDINGS, *segments, *misses, *BANDS[:3] * 3]:
            kinds = [kind for kind in (BANDS, PADDINGS, segments) if kind and part not in kind]
            others = [drawn.choice(kind) for kind in kinds if drawn.random() < 0.3]
            parts = drawn.sample([part, *others], 1 + len(others))
            is_plain = part not in misses and len(layers) < len(BANDS + PADDINGS + segments)
            layers.append(Layer(drawn.getrandbits(32), parts, is_plain))
        self.layers = nn.ModuleList(drawn.sample(layers, round(share * len(layers))))

    def forward(self, *arguments):
        return [layer(*arguments) for layer in self.layers]


def arguments(batch, queries, keys, seed):
    """Rows with holes in their padding, one of them all padding, and packed documents."""
    generator = torch.Generator().manual_seed(seed)
    padding = (torch.rand(batch, keys, generator=generator) < 0.7).long()
    padding[-1] = 0
    starts = torch.rand(batch, keys, generator=generator) < 0.3
    places = torch.arange(keys).expand(batch, -1)
    positions = places - (places * starts).cummax(-1).values
    x, memory = (
        torch.randn(batch, length, WIDTH, dtype=torch.float64, generator=generator)
        for length in (queries, keys)
    )
    return x, memory, padding, positions
