"""Plans: asking for one, reading it, and keeping it in a file."""

from __future__ import annotations

import hashlib
import json
import os
import warnings
from pathlib import Path
from typing import Any

from google.protobuf import json_format

from shardplan import daemon
from shardplan.errors import InputError, ShardplanError
from shardplan.summary import summarize
from shardplan.v1 import graph_pb2, plan_pb2, planner_pb2

_FORMAT_VERSION = 3
_GRAPH_VERSION = 2


class Plan:
    """How to run one graph on one mesh."""

    def __init__(self, response: planner_pb2.PlanResponse, export_digest: str = "") -> None:
        if response.plan.format_version > _FORMAT_VERSION:
            raise InputError(
                f"the plan has format version {response.plan.format_version}, and this package "
                f"reads {_FORMAT_VERSION}; upgrade shardplan"
            )
        self._response = response
        self._export_digest = export_digest

    @property
    def message(self) -> plan_pb2.Plan:
        """The Plan message of plan.proto."""
        return self._response.plan

    @property
    def _capture_digests(self) -> tuple[str, str] | None:
        """None for a plan that was made from an export."""
        ops, slash, modes = self._export_digest.partition("/")
        return (ops, modes) if slash else None

    def to_dict(self) -> dict[str, Any]:
        """What `shardplan plan --json` prints."""
        return summarize(self._response)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the file that `shardplan plan -o` would. It appears whole or not at all."""
        document = self.to_dict()
        document["export_digest"] = self._export_digest
        document["plan"] = json_format.MessageToDict(self.message, preserving_proto_field_name=True)
        target = Path(path)
        scratch = target.with_name(f".{target.name}.{os.urandom(4).hex()}")
        try:
            scratch.write_text(json.dumps(document) + "\n", encoding="utf-8")
            scratch.replace(target)
        finally:
            scratch.unlink(missing_ok=True)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Plan:
        """Reads a file from `Plan.save` or `shardplan plan -o`."""
        try:
            document = json.loads(Path(path).read_bytes())
            if not isinstance(document, dict) or not isinstance(document.get("plan"), dict):
                raise ValueError('it has no "plan" key; write one with `shardplan plan -o`')
            response = planner_pb2.PlanResponse(
                cached=document.get("cached", False),
                planning_seconds=document.get("planning_seconds", 0),
            )
            tried = {"meshes": document.get("meshes", [])}
            json_format.ParseDict(tried, response, ignore_unknown_fields=True)
            json_format.ParseDict(document["plan"], response.plan, ignore_unknown_fields=True)
        except (OSError, TypeError, ValueError, RecursionError, json_format.ParseError) as error:
            raise InputError(f"cannot read the plan {os.fspath(path)}: {error}") from None
        return Plan(response, str(document.get("export_digest", "")))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._response.SerializeToString(), self._export_digest)

    def __repr__(self) -> str:
        message = self.message
        return (
            f"<Plan {message.key[:12]} on mesh {'x'.join(map(str, message.mesh))}: "
            f"{message.step_seconds * 1e3:.3g} ms a step, {message.peak_bytes / 2**20:.1f} MiB>"
        )


def request_plan(
    request: planner_pb2.PlanRequest,
    server: str | None,
    digest: str,
    trace: str | os.PathLike[str] | None,
) -> Plan:
    """`digest` says what the graph was made from: `export_digest`, or a capture's two digests with
    a slash between them."""
    request.max_format_version, request.trace = _FORMAT_VERSION, trace is not None
    request.options.graph_version = _GRAPH_VERSION
    response = daemon.call("Planner/MakePlan", request, planner_pb2.PlanResponse, server)
    for warning in response.plan.names.warnings:
        warnings.warn(f"shardplan: {warning}", stacklevel=2)
    if trace is not None:
        if not response.trace:
            raise ShardplanError("option trace: this daemon writes none; upgrade shardpland")
        try:
            Path(trace).write_text(response.trace, encoding="utf-8")
        except OSError as error:
            raise InputError(f"cannot write the trace: {error}") from None
        response.ClearField("trace")
    return Plan(response, digest)


def export_digest(graph: graph_pb2.Graph) -> str:
    """Tells one export from another without a daemon. Devices and sizes are left out: the first do
    not matter, and the second are checked against the plan with a better message."""
    hasher = hashlib.sha256()
    for body in graph.bodies:
        for node in body.nodes:
            items = [item for a in node.arguments for item in (a.item, *a.list.items)]
            if node.results:
                values = [item.ListFields() for item in items if not item.device]
                hasher.update(repr((node.op, [v for set_ in values for _, v in set_])).encode())
    return hasher.hexdigest()


def _unpickle(response: bytes, digest: str) -> Plan:
    return Plan(planner_pb2.PlanResponse.FromString(response), digest)
