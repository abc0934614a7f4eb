"""A short way for the parameters that ops use as they are stored, and whose gradients stay here.

For the length of a step, each has a plain tensor in its place, to whose `.grad` autograd adds
without a call into Python.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

import torch

from shardplan.lending import local_of
from shardplan.runtime.boundary import like_stored
from shardplan.runtime.held import HeldGradients
from shardplan.runtime.parameters import Bucket, ParameterEdge, ParameterFlow
from shardplan.transport import Transport


class Leaves:
    def __init__(self, state: Mapping[int, torch.Tensor], unreached: Collection[int]) -> None:
        """`state` is by the plan's tensor. Those that get no gradient are by id."""
        self._state, self._unreached = state, unreached
        self.by_edge: dict[ParameterEdge, torch.Tensor] = {}
        self.without_gradient: list[torch.Tensor] = []
        self._others: dict[Bucket, Bucket] = {}

    def others_in(self, bucket: Bucket) -> Bucket:
        """The edges that go the long way."""
        if (others := self._others.get(bucket)) is None:
            others = self._others[bucket] = tuple(edge for edge in bucket if not self._add(edge))
        return others

    def hand_back(self) -> None:
        for edge, leaf in self.by_edge.items():
            parameter = self._state[edge.tensor]
            if leaf.grad is not None and parameter.grad is None:
                parameter.grad = like_stored(parameter, leaf.grad.to_dense())
            leaf.grad = None

    def _add(self, edge: ParameterEdge) -> bool:
        parameter = self._state[edge.tensor]
        if (
            edge.route.changes_values
            or edge.route.backward
            or not (edge.is_only and parameter.requires_grad)
            or parameter._backward_hooks
            or parameter._post_accumulate_grad_hooks
            or id(parameter) in self._unreached
        ):
            return False
        leaf = self.by_edge[edge] = local_of(parameter).detach().requires_grad_()
        if parameter.grad is None:
            self.without_gradient.append(leaf)
        else:
            leaf.grad = local_of(parameter.grad)
        return True


class LeafFlow(ParameterFlow):
    def __init__(
        self,
        transport: Transport,
        parameters: Mapping[int, torch.Tensor],
        held: HeldGradients,
        leaves: Leaves,
    ) -> None:
        super().__init__(transport, parameters, held)
        self._leaves = leaves

    def expect(self, bucket: Bucket) -> None:
        if others := self._leaves.others_in(bucket):
            super().expect(others)

    def open(self, bucket: Bucket) -> None:
        if others := self._leaves.others_in(bucket):
            super().open(others)

    def fetch(self, edge: ParameterEdge) -> torch.Tensor:
        leaf = self._leaves.by_edge.get(edge)
        return super().fetch(edge) if leaf is None else leaf

    def claim_new_gradients(self) -> None:
        """After backward. Autograd may have kept a view of a tensor that others read too."""
        waiting = self._leaves.without_gradient
        for leaf in waiting:
            if leaf.grad is not None:
                leaf.grad = self._own(leaf.grad.to_dense())
        waiting[:] = [leaf for leaf in waiting if leaf.grad is None]
