"""batch="local": joins the ranks' own rows into one batch, and cuts the results apart again."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from shardplan.agreement import fingerprint
from shardplan.capture.sizes import Dimension, Shapes
from shardplan.capture.subject import shapes_of
from shardplan.capture.whole import rows_of
from shardplan.errors import InputError
from shardplan.planning import repeats_in
from shardplan.runtime.boundary import moved_to
from shardplan.runtime.rows import RowExchange
from shardplan.signature import Signature
from shardplan.transport import Transport
from shardplan.transport.groups import gather_objects, local_device
from shardplan.variants import Call

_MASKS = ("attention_mask", "decoder_attention_mask")
PAD_VALUES = {
    **dict.fromkeys(
        (*_MASKS, "token_type_ids", "position_ids", "input_ids", "decoder_input_ids"), 0
    ),
    "labels": -100,
}


class _Header(NamedTuple):
    """What a rank tells the others about its arguments."""

    rows: int
    shapes: Shapes
    form: str
    # Of each argument that has no rows, and so must be the same everywhere.
    fingerprints: list[str | None]
    repeats: dict[int, int]
    # Those whose guards hold, each with a fingerprint of the tensors that it only reads.
    variants: dict[int, str]


@dataclasses.dataclass
class LocalCall(Call):
    # By rank.
    counts: tuple[int, ...] = ()
    own_shapes: tuple[Shapes, ...] = ()
    has_rows: tuple[bool, ...] = ()
    # Those whose guards hold on every rank.
    variants: frozenset[int] = frozenset()
    # Some argument was padded with a value that the user did not give.
    has_default_padding: bool = False
    # Some was padded for which there is no value: the error, if a plan is to run that.
    padding_problem: str = ""

    @property
    def is_padded(self) -> bool:
        return any(
            own and joined and own[1:] != joined[1:]
            for shapes in self.own_shapes
            for own, joined in zip(shapes, self.shapes, strict=True)
        )


class LocalBatches:
    def __init__(
        self,
        model: torch.nn.Module,
        signature: Signature,
        transport: Transport,
        pad_values: Mapping[str, float],
        declared: Sequence[tuple[str, int]],
    ) -> None:
        """`declared` has the name and dimension of each size that is known to vary."""
        self.exchange = RowExchange(transport)
        self._signature, self._transport = signature, transport
        self._given_pads = dict(pad_values)
        token = getattr(getattr(model, "config", None), "pad_token_id", None)
        tokens = (
            dict.fromkeys(("input_ids", "decoder_input_ids"), token)
            if isinstance(token, int) and token >= 0
            else {}
        )
        self._pad_values = PAD_VALUES | tokens | self._given_pads
        self._varying = set(declared)
        # Tensors without rows, even in a batch that happens to be as long as one of them.
        self._shared: set[str] = set()
        self._first_sizes: dict[tuple[str, int], int] = {}

    def join(self, args: Any, kwargs: Any, variants: dict[int, str]) -> LocalCall:
        leaves, form = self._signature.flatten(args, kwargs, strict=False)
        device, names = local_device(self._transport.mesh), self._signature.names(form)
        rows = rows_of(leaves)
        kinds = [
            (x.dtype, x.dim(), x.requires_grad) if isinstance(x, torch.Tensor) else None
            for x in leaves
        ]
        prints = [
            None if _starts_with(leaf, rows) and name not in self._shared else fingerprint(leaf)
            for leaf, name in zip(leaves, names, strict=True)
        ]
        repeats = repeats_in(leaves)
        own = _Header(rows, shapes_of(leaves), repr((names, kinds)), prints, repeats, variants)
        headers = gather_objects(self._transport.mesh, own)
        leaves = [moved_to(device, x) if isinstance(x, torch.Tensor) else x for x in leaves]
        about: dict[str, Any] = {
            "form": form,
            "names": lambda: names,
            "own_leaves": leaves,
            "counts": tuple(header.rows for header in headers),
            "variants": frozenset.intersection(*(frozenset(h.variants) for h in headers)),
        }
        if obstacle := _obstacle(headers, names):
            return LocalCall(leaves=leaves, dynamic={}, obstacle=obstacle, **about)
        has_rows = tuple(mark is None for mark in prints)
        pairs = zip(names, leaves, has_rows, strict=True)
        self._shared.update(n for n, x, has in pairs if isinstance(x, torch.Tensor) and not has)
        joined, problem, has_default = list(leaves), "", False
        paths = self._signature.paths(form)
        dynamic: dict[tuple[int, int], Dimension] = {}
        for place in itertools.compress(range(len(leaves)), has_rows):
            shapes: list[Any] = [header.shapes[place] for header in headers]
            dynamic |= self._dimensions(place, names[place], shapes)
            rows_here = leaves[place]
            if len({shape[1:] for shape in shapes}) > 1:
                key = next((key for key in reversed(paths[place]) if key in self._pad_values), "")
                problem = problem or ("" if key else _no_pad_value(paths[place][0], shapes))
                has_default |= bool(key) and key not in self._given_pads
                rows_here = _padded(rows_here, shapes, self._pad_values.get(key, 0))
            elif all(header.repeats.get(place) == repeats.get(place, -1) for header in headers):
                joined[place] = joined[repeats[place]]
                continue
            joined[place] = self.exchange.join(rows_here, about["counts"])
        return LocalCall(
            leaves=joined,
            dynamic=dynamic,
            own_shapes=tuple(dict.fromkeys(header.shapes for header in headers)),
            has_rows=has_rows,
            has_default_padding=has_default,
            padding_problem=problem,
            **about,
        )

    def is_padded_on_the_left(self, call: LocalCall) -> bool:
        """Whether any rank's mask hides the start of a row. It waits for the device."""
        named = zip(call.names(), call.own_leaves, strict=True)
        masks = (x for name, x in named if name.endswith(_MASKS) and isinstance(x, torch.Tensor))
        is_own = any(mask.dim() == 2 and not mask[:, :1].all() for mask in masks)
        return any(gather_objects(self._transport.mesh, is_own))

    def _dimensions(
        self, place: int, name: str, shapes: Sequence[Any]
    ) -> dict[tuple[int, int], Dimension]:
        """The rows, and each size that has ever varied."""
        dynamic = {(place, 0): Dimension("rows")}
        for dim, sizes in list(enumerate(zip(*shapes, strict=True)))[1:]:
            first = self._first_sizes.setdefault((name, dim), sizes[0])
            if set(sizes) != {first}:
                self._varying.add((name, dim))
            if (name, dim) in self._varying:
                dynamic[place, dim] = Dimension(f"length {first}")
        return dynamic


def _padded(tensor: torch.Tensor, shapes: Sequence[Any], value: float) -> torch.Tensor:
    missing = [max(sizes) - own for own, *sizes in zip(tensor.shape, *shapes, strict=True)]
    return functional.pad(tensor, [n for more in missing[:0:-1] for n in (0, more)], value=value)


def _no_pad_value(name: str, shapes: Sequence[Any]) -> str:
    sizes = " and ".join(dict.fromkeys(str(list(shape[1:])) for shape in shapes))
    return (
        f"the rows of '{name}' have the shapes {sizes} on different ranks. Say what to pad them "
        f'with, as in pad_values={{"{name}": 0}}'
    )


def check_pad_values(pad_values: Any, local: bool) -> Mapping[str, float]:
    if pad_values is not None and not local:
        raise InputError('pad_values= is for batch="local"')
    is_numbers = isinstance(pad_values, Mapping) and all(
        isinstance(name, str) and isinstance(value, int | float)
        for name, value in pad_values.items()
    )
    if pad_values is not None and not is_numbers:
        raise InputError(
            'pad_values must be a dict from argument name to number, such as {"ids": 0}'
        )
    return pad_values or {}


def _starts_with(leaf: Any, rows: int) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.shape[:1] == (rows,)


def _obstacle(headers: Sequence[_Header], names: Sequence[str]) -> str:
    first = headers[0]
    if any(header.form != first.form for header in headers):
        return "the ranks pass different kinds of arguments"
    for place, name in enumerate(names):
        if any(header.fingerprints[place] != first.fingerprints[place] for header in headers):
            return f"'{name}' differs between ranks, and does not start with the batch's rows"
    for number, mark in first.variants.items():
        if any(header.variants.get(number, mark) != mark for header in headers):
            return "a buffer or a tensor attribute differs between ranks"
    return "" if None in first.fingerprints else "no argument has rows"
