"""Random variants of a case: other dtypes, shapes and numbers, valid or not."""

import copy

from op_cases import tensors_of

FLOATS = ["float32", "float64", "float16", "bfloat16"]
DTYPES = [*FLOATS, "int64", "int32", "int16", "int8", "uint8", "bool"]


def _set_dtype(meta, dtype):
    meta["dtype"] = dtype
    meta["requires_grad"] &= dtype in FLOATS


def _change_one_dtype(case, metas, rng):
    _set_dtype(rng.choice(metas), rng.choice(DTYPES))


def _change_common_dtype(case, metas, rng):
    old, new = metas[0]["dtype"], rng.choice(DTYPES)
    for meta in metas:
        if meta["dtype"] == old:
            _set_dtype(meta, new)


def _change_gradients(case, metas, rng):
    for meta in metas:
        meta["requires_grad"] = meta["dtype"] in FLOATS and rng.random() < 0.5


def _change_one_size(case, metas, rng):
    if shape := rng.choice(metas)["shape"]:
        dim = rng.randrange(len(shape))
        shape[dim] = rng.choice([0, 1, 1, shape[dim] + 1, shape[dim] + 3, shape[dim] * 2])


def _change_common_size(case, metas, rng):
    if shape := rng.choice(metas)["shape"]:
        old, new = rng.choice(shape), rng.choice([0, 1, 2, 3, 5, 7, 8])
        for meta in metas:
            meta["shape"] = [new if size == old else size for size in meta["shape"]]


def _change_rank(case, metas, rng):
    shape = rng.choice(metas)["shape"]
    if shape and rng.random() < 0.5:
        shape.pop(rng.choice([0, -1]))
    else:
        shape.insert(rng.choice([0, len(shape)]), rng.choice([1, 2]))


def _other_value(value, rng):
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return rng.choice([value + 1, value - 1, value + 5, -value, 0, 1, -1, float(value)])
    if isinstance(value, float):
        return rng.choice([0.0, 0.5, 1.0, 2.5, -1.5, 2, True])
    if isinstance(value, dict) and "dtype" in value:
        return {"dtype": rng.choice(DTYPES)}
    if not isinstance(value, list) or not value:
        return value
    at = rng.randrange(len(value))
    item = value[at]
    changed = type(item)(_other_value(item, rng)) if isinstance(item, int | float) else item
    items = rng.choice([[changed], [changed], [], [item, copy.deepcopy(item)]])
    return [*value[:at], *items, *value[at + 1 :]]


def _change_argument(case, metas, rng):
    names = [name for name, v in case["args"].items() if not (type(v) is dict and "tensor" in v)]
    names = [name for name in names if name != "pin_memory"]  # its answer depends on the machine
    if names:
        name = rng.choice(names)
        case["args"][name] = _other_value(case["args"][name], rng)


_TENSOR_CHANGES = [
    _change_one_dtype,
    _change_common_dtype,
    _change_gradients,
    _change_one_size,
    _change_common_size,
    _change_rank,
]


def variant(case, rng):
    case = copy.deepcopy({"op": case["op"], "args": case["args"]})
    for _ in range(rng.choice([1, 1, 2])):
        metas = tensors_of(case)
        changes = [*_TENSOR_CHANGES, _change_argument] if metas else [_change_argument]
        rng.choice(changes)(case, metas, rng)
    return case
