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
from shardplan.runtime.rows import RowExchange
from shardplan.signature import Signature
from shardplan.transport import Transport
from shardplan.transport.groups import gather_objects, local_device
from shardplan.variants import Call

_MASKS = ("attention_mask", "decoder_attention_mask")
_PAD_VALUES = {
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
    variants: list[int]


@dataclasses.dataclass
class LocalCall(Call):
    # By rank.
    counts: tuple[int, ...] = ()
    own_shapes: tuple[Shapes, ...] = ()
    has_rows: tuple[bool, ...] = ()
    # Those whose guards hold on every rank.
    variants: frozenset[int] = frozenset()
    # Why the padding that was done may not be trusted.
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
        self._pad_values = _PAD_VALUES | tokens | self._given_pads
        self._looks_ahead = any(getattr(m, "is_causal", None) is False for m in model.modules())
        self._varying = set(declared)
        self._first_sizes: dict[tuple[str, int], int] = {}

    def join(self, args: Any, kwargs: Any, variants: list[int]) -> LocalCall:
        leaves, form = self._signature.flatten(args, kwargs, strict=False)
        device, names = local_device(self._transport.mesh), self._signature.names(form)
        rows = rows_of(leaves)
        kinds = [
            (x.dtype, x.dim(), x.requires_grad) if isinstance(x, torch.Tensor) else None
            for x in leaves
        ]
        prints = [None if _starts_with(leaf, rows) else fingerprint(leaf) for leaf in leaves]
        own = _Header(rows, shapes_of(leaves), repr((names, kinds)), prints, variants)
        headers = gather_objects(self._transport.mesh, own)
        leaves = [x.to(device) if isinstance(x, torch.Tensor) else x for x in leaves]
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
        joined, problem = list(leaves), ""
        dynamic: dict[tuple[int, int], Dimension] = {}
        for place in itertools.compress(range(len(leaves)), has_rows):
            shapes: list[Any] = [header.shapes[place] for header in headers]
            dynamic |= self._dimensions(place, names[place], shapes)
            padded, trouble = self._pad(
                leaves[place], self._signature.paths(form)[place], shapes, names
            )
            joined[place], problem = self.exchange.join(padded, about["counts"]), problem or trouble
        return LocalCall(
            leaves=joined,
            dynamic=dynamic,
            own_shapes=tuple(dict.fromkeys(header.shapes for header in headers)),
            has_rows=has_rows,
            padding_problem=problem,
            **about,
        )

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

    def _pad(
        self, tensor: torch.Tensor, path: Sequence[Any], shapes: Sequence[Any], names: list[str]
    ) -> tuple[torch.Tensor, str]:
        if len({shape[1:] for shape in shapes}) == 1:
            return tensor, ""
        key = next((key for key in reversed(path) if key in self._pad_values), None)
        problem = ""
        has_mask = any(name.endswith("attention_mask") for name in names)
        sees_padding = self._looks_ahead and not has_mask
        if key is None:
            sizes = " and ".join(dict.fromkeys(str(list(shape[1:])) for shape in shapes))
            problem = (
                f"the rows of '{path[0]}' have the shapes {sizes} on different ranks. Say what to "
                f'pad them with, as in pad_values={{"{path[0]}": 0}}'
            )
        elif key == "input_ids" and key not in self._given_pads and sees_padding:
            problem = "'input_ids' has other lengths on other ranks; pass an attention_mask too"
        longest = [max(sizes) for sizes in zip(*shapes, strict=True)]
        widths = [
            n
            for dim in range(tensor.dim() - 1, 0, -1)
            for n in (0, longest[dim] - tensor.shape[dim])
        ]
        return functional.pad(tensor, widths, value=self._pad_values.get(key, 0)), problem  # type: ignore[arg-type]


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
    return "" if None in first.fingerprints else "no argument has rows"
