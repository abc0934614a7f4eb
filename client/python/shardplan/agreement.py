"""One plan for all ranks of a mesh."""

import hashlib
from collections.abc import Callable

from torch.distributed.device_mesh import DeviceMesh

from shardplan.errors import InputError, ShardplanError
from shardplan.planning import Plan, export_digest, request_plan
from shardplan.transport.groups import broadcast_object, gather_objects
from shardplan.v1 import graph_pb2, planner_pb2


def common_plan(mesh: DeviceMesh, request: planner_pb2.PlanRequest, server: str | None) -> Plan:
    """The first rank asks the daemon, once all agree on the question. A refusal is raised on
    every rank."""
    question = planner_pb2.PlanRequest()
    question.CopyFrom(request)
    question.ClearField("graph")
    _require_same(mesh, _graph_digest(request.graph), "model or arguments")
    _require_same(mesh, _digest(question.SerializeToString(deterministic=True)), "options")
    return _on_first_rank(mesh, lambda: request_plan(request, server))


def check_given_plan(mesh: DeviceMesh, plan: Plan, graph: graph_pb2.Graph) -> None:
    """Whether a plan from a file is for this mesh and this export, and the same on all ranks."""
    message = plan.message
    _require_same(mesh, _digest(message.SerializeToString(deterministic=True)), "plan")
    _require_same(mesh, _graph_digest(graph), "model or arguments")
    if tuple(message.mesh) != tuple(mesh.shape):
        raise InputError(f"the plan is for mesh {tuple(message.mesh)}, not {tuple(mesh.shape)}")
    body = graph.bodies[0]
    arguments = [given for given in body.inputs if given.kind == graph_pb2.Input.USER]
    same_ends = (len(message.inputs), len(message.outputs)) == (len(arguments), len(body.outputs))
    if not same_ends or plan._export_digest not in ("", export_digest(graph)):
        raise InputError(
            "the plan is for another graph: the model, its arguments' shapes, its train() or "
            "eval() mode or the version of torch has changed since. Make the plan again"
        )


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _graph_digest(graph: graph_pb2.Graph) -> str:
    inputs = b"".join(given.SerializeToString() for given in graph.bodies[0].inputs)
    return _digest(inputs) + export_digest(graph)


def _require_same(mesh: DeviceMesh, digest: str, what: str) -> None:
    digests = gather_objects(mesh, digest)
    ranks = mesh.mesh.flatten().tolist()
    differing = [rank for rank, theirs in zip(ranks, digests, strict=True) if theirs != digests[0]]
    if differing:
        raise InputError(
            f"rank {differing[0]} differs from rank {ranks[0]} in its {what}; all ranks must pass "
            "the same, with the whole batch or a DTensor as each argument"
        )


def _on_first_rank(mesh: DeviceMesh, make: Callable[[], Plan]) -> Plan:
    outcome: Plan | ShardplanError | None = None
    if not any(mesh.get_coordinate() or ()):
        try:
            outcome = make()
        except ShardplanError as error:
            outcome = error
    outcome = broadcast_object(mesh, outcome)
    if isinstance(outcome, ShardplanError):
        raise outcome
    assert outcome is not None
    return outcome
