"""Random operands for a case, found by trial so that no op needs special knowledge."""

import math

import torch
from op_cases import run, tensors_of

# Where random floats are drawn: about zero, then inside the domains of log, asin and acosh.
_FLOAT_RANGES = [(-2.0, 2.0), (0.1, 0.9), (1.1, 2.0)]


def _draw(meta, float_range, integer_range, generator):
    dtype = getattr(torch, meta["dtype"])
    if "values" in meta:
        return torch.tensor(meta["values"], dtype=dtype)
    if dtype == torch.bool:
        return torch.randint(2, meta["shape"], generator=generator).bool()
    if not (dtype.is_floating_point or dtype.is_complex):
        return torch.randint(*integer_range, meta["shape"], generator=generator).to(dtype)
    low, high = float_range
    return torch.rand(meta["shape"], generator=generator, dtype=dtype) * (high - low) + low


def leaves(case, values):
    """Copies of the values that require a gradient where the case says so."""
    metas = tensors_of(case)
    return [
        value.clone().requires_grad_(meta["requires_grad"])
        for value, meta in zip(values, metas, strict=True)
    ]


def draw_operands(case, seed=0):
    """Operands that the op takes, if possible with finite results; None if none are found."""
    metas = tensors_of(case)
    sizes = {size for meta in metas for size in meta["shape"] if size > 0}
    # Indices reach as far as the op allows. A divisor must not be 0.
    integer_ranges = [(0, size) for size in sorted(sizes | {1}, reverse=True)]
    integer_ranges.insert(-1, (1, 4))
    generator, taken = torch.Generator().manual_seed(seed), None
    for float_range in _FLOAT_RANGES:
        for integer_range in integer_ranges:
            values = [_draw(meta, float_range, integer_range, generator) for meta in metas]
            try:
                results = run(case, [leaf.clone() for leaf in leaves(case, values)])
            except (RuntimeError, IndexError, ValueError):
                continue
            if all(math.isfinite(abs(torch.as_tensor(r).detach().sum())) for r in results):
                return values
            taken = taken or values
            break
    return taken
