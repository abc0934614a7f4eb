"""Layouts: which part of a tensor each rank of a mesh holds. See docs/layouts.md."""

from __future__ import annotations

import functools
import itertools
import math
import re
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.distributed.tensor import Partial, Placement, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from shardplan.errors import InputError

Shape = tuple[int, ...]
# Ascending positions along one dimension; a range whenever they are consecutive.
Indices = range | np.ndarray

# Spaces may stand between these, but not within one.
_TOKEN = re.compile(r"\{[^}]*\}|SUM|MEAN|AVG|MAX|MIN|\S", re.ASCII)
_LAYOUT = re.compile(r"((?:R|S(?:[0-9](?:\{[^}]*\})?)+)*)((?:\+P[a-z]*[0-9]+)*)")
_DIMENSION = re.compile(r"R|S(?:\d(?:\{[^}]*\})?)+")
_SPLIT = re.compile(r"(\d+)(\{[^}]*\})?")
_FACTOR = re.compile(r"\{\s*(?:0*([1-9]\d*)\s*\*\s*)?_\s*(?:\*\s*0*([1-9]\d*)\s*)?\}", re.ASCII)
_SECTIONS = re.compile(r"\{\s*\d+\s*(?:\+\s*\d+\s*)*\}", re.ASCII)
_PARTIAL = re.compile(r"\+P([a-z]*)(\d+)")
_REDUCTIONS = {"SUM": "sum", "MEAN": "mean", "AVG": "mean", "MAX": "max", "MIN": "min"}
_FAKE_MODE = torch._C._TorchDispatchModeKey.FAKE
_uploaded: dict[tuple[int, torch.Stream], torch.Tensor] = {}


@dataclass(frozen=True)
class Position:
    """A rank's place in a mesh."""

    mesh: Shape
    coordinates: Shape

    def cut(self, size: int, axes: Iterable[int]) -> range:
        """This rank's part of `size` when `axes` cut it in turn, as torch.chunk does."""
        part = range(size)
        for axis in axes:
            chunk = -(-len(part) // self.mesh[axis])
            part = part[chunk * self.coordinates[axis] :][:chunk]
        return part

    def group(self, axes: Iterable[int]) -> list[Position]:
        """The ranks that differ from this one on just `axes`, itself included, row-major."""
        varying = set(axes)
        choices = [
            range(size) if axis in varying else [self.coordinates[axis]]
            for axis, size in enumerate(self.mesh)
        ]
        return [Position(self.mesh, coordinates) for coordinates in itertools.product(*choices)]

    def group_size(self, axes: Iterable[int]) -> int:
        return math.prod(self.mesh[axis] for axis in set(axes))


@dataclass(frozen=True)
class Split:
    """Mesh axes that see a dimension as outer x n x inner and cut n, or cut each section."""

    axes: tuple[int, ...]
    outer: int = 1
    inner: int = 1
    sections: tuple[int, ...] = ()

    @property
    def is_plain(self) -> bool:
        return self.outer == self.inner == 1 and not self.sections

    def mask(self, size: int, position: Position) -> np.ndarray:
        """Which of a dimension's elements the rank keeps."""
        lengths = self.sections or (size // (self.outer * self.inner),)
        kept = [np.zeros(length, dtype=bool) for length in lengths]
        for section in kept:
            part = position.cut(len(section), self.axes)
            section[part.start : part.stop] = True
        return np.tile(np.repeat(np.concatenate(kept), self.inner), self.outer)

    def __str__(self) -> str:
        axes = "".join(map(str, self.axes))
        if self.sections:
            return f"{axes}{{{'+'.join(map(str, self.sections))}}}"
        outer = f"{self.outer}*" if self.outer > 1 else ""
        inner = f"*{self.inner}" if self.inner > 1 else ""
        return axes if self.is_plain else f"{axes}{{{outer}_{inner}}}"


@dataclass(frozen=True)
class Layout:
    """The splits of each dimension, and the reductions pending over mesh axes."""

    dims: tuple[tuple[Split, ...], ...]
    # (axis, "sum" | "mean" | "max" | "min"), by axis.
    partials: tuple[tuple[int, str], ...] = ()

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def parse(text: str) -> Layout:
        """Reads "S0R", "RS10+P2", "S0{3*_}R" or "S0{8+4+4}R"."""
        tokens = _TOKEN.findall(text.upper())
        match = _LAYOUT.fullmatch("".join(_REDUCTIONS.get(token, token) for token in tokens))
        if match is None:
            raise InputError(f"{text!r} is not a layout; write it like S0R, RS01 or RR+P1")
        dims = tuple(_parse_dimension(part, text) for part in _DIMENSION.findall(match[1]))
        partials = sorted(
            (int(axis), reduction or "sum")
            for reduction, axes in _PARTIAL.findall(match[2])
            for axis in axes
        )
        layout = Layout(dims, tuple(partials))
        axes = layout.split_axes + layout.partial_axes
        if len(set(axes)) != len(axes):
            raise InputError(f"the layout {text!r} uses a mesh axis twice")
        if len({reduction for _, reduction in partials}) > 1:
            raise InputError(f"the layout {text!r} has pending reductions of several kinds")
        if sum(bool(split.sections) for splits in dims for split in splits) > 1:
            raise InputError(f"the layout {text!r} has several lists of sections")
        return layout

    @staticmethod
    def whole(rank: int) -> Layout:
        return Layout(((),) * rank)

    def __str__(self) -> str:
        text = "".join("S" + "".join(map(str, splits)) if splits else "R" for splits in self.dims)
        for reduction in dict.fromkeys(kind for _, kind in self.partials):
            axes = "".join(str(axis) for axis, kind in self.partials if kind == reduction)
            text += f"+P{reduction.removeprefix('sum')}{axes}"
        return text

    def axes_of(self, dim: int) -> tuple[int, ...]:
        return tuple(axis for split in self.dims[dim] for axis in split.axes)

    @property
    def split_axes(self) -> tuple[int, ...]:
        return tuple(axis for dim in range(len(self.dims)) for axis in self.axes_of(dim))

    @property
    def partial_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, _ in self.partials)

    def indices(self, shape: Sequence[int], position: Position) -> tuple[Indices, ...]:
        """By dimension, the positions in the whole tensor of the rank's local elements."""
        return tuple(
            _dimension_indices(splits, size, position)
            for splits, size in zip(self.dims, shape, strict=True)
        )

    def local_shape(self, shape: Sequence[int], position: Position) -> Shape:
        return tuple(map(len, self.indices(shape, position)))

    def boxes(self, shape: Sequence[int], position: Position) -> list[tuple[range, ...]]:
        """The boxes of the whole tensor that the rank holds, in ascending order."""
        return list(itertools.product(*map(runs, self.indices(shape, position))))

    def shard(self, whole: torch.Tensor, position: Position) -> torch.Tensor:
        """The rank's part of a whole tensor; a view where it is one box."""
        return take(whole, self.indices(whole.shape, position))

    def to_placements(self, mesh: Sequence[int]) -> tuple[Placement, ...]:
        """The DTensor placements on a mesh of these sizes."""
        placements: list[Placement] = [Replicate()] * len(mesh)
        for dim, splits in enumerate(self.dims):
            if not all(split.is_plain for split in splits):
                raise InputError(f"a DTensor cannot hold {self}: a rank has several boxes")
            axes = self.axes_of(dim)
            for order, axis in enumerate(axes):
                stride = math.prod(mesh[major] for major in axes[:order] if major > axis)
                placements[axis] = (
                    _StridedShard(dim, split_factor=stride) if stride > 1 else Shard(dim)
                )
        for axis, reduction in self.partials:
            placements[axis] = Partial("avg" if reduction == "mean" else reduction)
        return tuple(placements)

    @staticmethod
    def from_placements(placements: Sequence[Placement], rank: int, mesh: Sequence[int]) -> Layout:
        """The layout of a DTensor of `rank` dimensions. Mesh axes of size 1 become whole."""
        orders: list[list[int]] = [[] for _ in range(rank)]
        partials = []
        for axis, placement in reversed(list(enumerate(placements))):
            if mesh[axis] == 1 or isinstance(placement, Replicate):
                continue
            if isinstance(placement, Shard | _StridedShard):
                _insert_axis(orders[placement.dim], axis, placement, mesh)
            elif type(placement) is Partial and placement.reduce_op in ("sum", "avg", "max", "min"):
                partials.append((axis, placement.reduce_op.replace("avg", "mean")))
            else:
                raise InputError(f"no layout describes the placement {placement!r}")
        dims = tuple((Split(tuple(axes)),) if axes else () for axes in orders)
        return Layout(dims, tuple(sorted(partials)))


def _parse_dimension(part: str, text: str) -> tuple[Split, ...]:
    """Axes that cut one factor make one split, in which they cut in turn. Sections are cut by all
    axes of their dimension."""
    splits = [_parse_split(digits, factor, text) for digits, factor in _SPLIT.findall(part)]
    merged = []
    for (outer, inner), run in itertools.groupby(splits, lambda split: (split.outer, split.inner)):
        alike = list(run)
        lists = [split.sections for split in alike if split.sections]
        if len(lists) > 1 or (lists and len(alike) < len(splits)):
            raise InputError(f"the layout {text!r} has sections beside other braces")
        axes = tuple(axis for split in alike for axis in split.axes)
        merged.append(Split(axes, outer, inner, *lists))
    return tuple(merged)


def _parse_split(digits: str, factor: str, text: str) -> Split:
    axes = tuple(map(int, digits))
    if _SECTIONS.fullmatch(factor):
        return Split(axes, sections=tuple(map(int, factor[1:-1].split("+"))))
    match = _FACTOR.fullmatch(factor or "{_}")
    if match is None:
        raise InputError(f"the layout {text!r} has a bad factor; write it like {{3*_}} or {{8+4}}")
    return Split(axes, int(match[1] or 1), int(match[2] or 1))


def _insert_axis(order: list[int], axis: int, placement: Placement, mesh: Sequence[int]) -> None:
    """Puts `axis` behind those later axes whose sizes multiply to its stride."""
    stride = getattr(placement, "split_factor", 1)
    for place in range(len(order) + 1):
        if math.prod(mesh[major] for major in order[:place]) == stride:
            order.insert(place, axis)
            return
    raise InputError(f"no order of mesh axes describes the placement {placement!r}")


@functools.lru_cache(maxsize=16384)
def _dimension_indices(splits: tuple[Split, ...], size: int, position: Position) -> Indices:
    if size == 0 or all(split.is_plain for split in splits):
        return position.cut(size, (axis for split in splits for axis in split.axes))
    kept = np.logical_and.reduce([split.mask(size, position) for split in splits])
    return _compact(np.flatnonzero(kept))


def _compact(indices: np.ndarray) -> Indices:
    if len(indices) == 0:
        return range(0)
    first, last = int(indices[0]), int(indices[-1])
    return range(first, last + 1) if last - first + 1 == len(indices) else indices


def runs(indices: Indices) -> list[range]:
    """The stretches of consecutive positions."""
    if isinstance(indices, range):
        return [indices] if indices else []
    stretches = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    return [range(int(stretch[0]), int(stretch[-1]) + 1) for stretch in stretches]


def overlap(first: Indices, second: Indices) -> tuple[Indices, Indices]:
    """Where in `first`, and where in `second`, the positions are that both have."""
    if isinstance(first, range) and isinstance(second, range):
        start, stop = max(first.start, second.start), min(first.stop, second.stop)
        if start >= stop:
            return range(0), range(0)
        return (
            range(start - first.start, stop - first.start),
            range(start - second.start, stop - second.start),
        )
    _, in_first, in_second = np.intersect1d(first, second, assume_unique=True, return_indices=True)
    return _compact(in_first), _compact(in_second)


@functools.lru_cache(maxsize=4096)
def contiguous_strides(shape: Shape) -> Shape:
    return tuple(torch._prims_common.make_contiguous_strides_for(shape))


def on_device(indices: np.ndarray, device: torch.device) -> torch.Tensor:
    """Uploaded once for each stream, without blocking the host, and kept as long as `indices`."""
    if device.type == "cpu" or torch._C._get_dispatch_mode(_FAKE_MODE) is not None:
        return torch.as_tensor(indices, device=device)
    key = id(indices), torch.accelerator.current_stream(device)
    if key not in _uploaded:
        with torch.inference_mode(False):
            _uploaded[key] = torch.from_numpy(indices).to(device, non_blocking=True)
        weakref.finalize(indices, _uploaded.pop, key)
    return _uploaded[key]


def take(tensor: torch.Tensor, selection: Sequence[Indices]) -> torch.Tensor:
    """The elements at `selection`; a view where it is one box."""
    for dim, indices in enumerate(selection):
        if not isinstance(indices, range):
            tensor = tensor.index_select(dim, on_device(indices, tensor.device))
        elif len(indices) != tensor.shape[dim]:
            tensor = tensor.narrow(dim, indices.start if indices else 0, len(indices))
    return tensor


def put(tensor: torch.Tensor, selection: Sequence[Indices], values: torch.Tensor) -> None:
    """Writes `values` where `take` would read."""
    scattered = [dim for dim, indices in enumerate(selection) if not isinstance(indices, range)]
    if not scattered:
        take(tensor, selection).copy_(values)
        return
    dim = scattered[0]
    box = [range(tensor.shape[d]) if d in scattered else part for d, part in enumerate(selection)]
    target = take(tensor, box)
    index = on_device(np.asarray(selection[dim]), tensor.device)
    if len(scattered) > 1:
        slab = target.index_select(dim, index)
        rest = [selection[d] if d in scattered[1:] else range(n) for d, n in enumerate(slab.shape)]
        put(slab, rest, values)
        values = slab
    target.index_copy_(dim, index, values)
