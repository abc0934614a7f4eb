"""A plan under the keys of `shardplan plan --json`."""

import re
from collections.abc import Sequence
from typing import Any

from shardplan.chunking_summary import summarize_regions
from shardplan.v1 import pipeline_pb2, plan_pb2, planner_pb2

OPAQUE_OP = "shardplan.opaque.default"
_BASELINE_FIELDS = (
    "step_seconds",
    "peak_bytes",
    "fits",
    "recomputed_blocks",
    "parameters_kept",
    "parameters_gathered_again",
)


def summarize(response: planner_pb2.PlanResponse) -> dict[str, Any]:
    plan = response.plan
    return {
        "key": plan.key,
        "cached": response.cached,
        "planning_seconds": response.planning_seconds,
        "mesh": list(plan.mesh),
        **_summary(plan),
        "step_seconds": plan.step_seconds,
        "update_seconds": plan.update_seconds,
        "lower_bound_seconds": plan.lower_bound_seconds,
        "search_gap": _search_gap(plan),
        "peak_bytes": plan.peak_bytes,
        "flops": int(plan.flops),
        "tensors": {name: _tensor(kind) for name, _, kind in named_tensors(plan)},
        "parameters": {
            target: kind.layout
            for _, target, kind in named_tensors(plan)
            if target and kind.kind == plan_pb2.TensorType.PARAMETER
        },
        "redistributions": [_redistribution(plan, edge) for edge in plan.redistributions],
        "fallbacks": [
            name
            for name, node in zip(plan.names.nodes, plan.nodes, strict=True)
            if plan.strategies[node.strategy].fallback
        ],
        "opaque": [
            _opaque_part(plan, index)
            for index, node in enumerate(plan.nodes)
            if plan.strategies[node.strategy].op == OPAQUE_OP
        ],
        "chunks": summarize_regions(plan.chunking, plan.names),
        "baselines": {
            b.name: {field: getattr(b, field) for field in _BASELINE_FIELDS} for b in plan.baselines
        },
        **_gain(plan),
        **_microbatches(plan),
        "pipeline": _pipeline(plan.pipeline) if plan.HasField("pipeline") else None,
        "candidates": list(map(_mesh, plan.candidates)),
        **_optimizer_state(plan),
        "memory_at_peak": {
            field.name: getattr(plan.memory_at_peak, field.name)
            for field in plan.memory_at_peak.DESCRIPTOR.fields
        },
        "recomputed_blocks": list(plan.recomputed_blocks),
        "held_parameters": sum(edge.held for edge in plan.redistributions),
        "recomputation": _recomputation(plan),
        "offload": _offload(plan),
        "host_bytes": plan.host_bytes,
        "attention": ", ".join(dict.fromkeys(use.way for use in plan.attention)),
        "guards": [_in_callers_names(plan, guard) for guard in plan.guards],
        "cut_short": plan.cut_short,
        **({"meshes": list(map(_mesh, response.meshes))} if response.meshes else {}),
    }


def _recomputation(plan: plan_pb2.Plan) -> dict[str, list[int]]:
    levels = plan.recomputation_levels or ["full"] * len(plan.recomputed_blocks)
    blocks: dict[str, list[int]] = {}
    for block, level in zip(plan.recomputed_blocks, levels, strict=True):
        blocks.setdefault(level, []).append(block)
    return blocks


def _offload(plan: plan_pb2.Plan) -> dict[str, Any]:
    chosen = {"activations": list(plan.offloaded_blocks), "optimizer": plan.offloads_optimizer}
    return {what: value for what, value in chosen.items() if value}


def _microbatches(plan: plan_pb2.Plan) -> dict[str, int | None]:
    count = plan.options.microbatches or 1
    return {"microbatches": count, "microbatch_size": plan.summary.rows // count or None}


def _pipeline(pipeline: pipeline_pb2.Pipeline) -> dict[str, Any]:
    stages = [
        {
            "blocks": [b for c in pipeline.chunks if c.stage == number for b in c.blocks],
            "seconds": stage.seconds,
            "peak_bytes": stage.peak_bytes,
        }
        for number, stage in enumerate(pipeline.stages)
    ]
    return {
        "schedule": pipeline.schedule,
        "stage_chunks": len(pipeline.chunks) // len(stages),
        "bubble_seconds": pipeline.bubble_seconds,
        "stages": stages,
    }


def _mesh(tried: planner_pb2.MeshCandidate | pipeline_pb2.JobCandidate) -> dict[str, Any]:
    fields = {field.name: getattr(tried, field.name) for field in tried.DESCRIPTOR.fields}
    return fields | {"mesh": list(tried.mesh)}


def _summary(plan: plan_pb2.Plan) -> dict[str, Any]:
    """A plan from an earlier version has none."""
    if not plan.HasField("summary"):
        return {}
    summary = plan.summary
    return {
        "scheme": summary.scheme,
        "axis_roles": list(summary.axis_roles),
        "useful_flops": summary.useful_flops,
        "mfu": summary.mfu,
        "tokens_per_second": summary.tokens_per_second if summary.length else None,
        "experts": list(map(_expert_layers, summary.experts)),
    }


def _expert_layers(layers: plan_pb2.ExpertLayers) -> dict[str, Any]:
    numbers = {key: getattr(layers, key) for key in ("layers", "experts", "ranks", "imbalance")}
    axes = {key: list(getattr(layers, key)) for key in ("axes", "routed_axes", "width_axes")}
    return numbers | axes | {"rerun": layers.rerun}


def _gain(plan: plan_pb2.Plan) -> dict[str, Any]:
    best = min((b for b in plan.baselines if b.fits), key=lambda b: b.step_seconds, default=None)
    if best is None:
        return {}
    gain = 1 - plan.step_seconds / best.step_seconds if best.step_seconds > 0 else 0.0
    return {"best_baseline": best.name, "gain": gain}


def _optimizer_state(plan: plan_pb2.Plan) -> dict[str, Any]:
    """A dtype of 16 bits if any of the state has that, or else the first parameter's."""
    dtypes = [
        plan.options.optimizer_dtype or kind.stored_dtype or kind.dtype
        for kind in (plan.types[index] for index in plan.tensors)
        if kind.kind == plan_pb2.TensorType.PARAMETER and kind.requires_grad
    ]
    if plan.options.inference or plan.options.optimizer == "sgd" or not dtypes:
        return {}
    narrow = (dtype for dtype in dtypes if dtype in ("bfloat16", "float16"))
    return {"optimizer_state_dtype": next(narrow, dtypes[0])}


def _opaque_part(plan: plan_pb2.Plan, node: int) -> dict[str, Any]:
    arguments = {a.name: a for a in plan.strategies[plan.nodes[node].strategy].arguments}
    return {
        "node": plan.names.nodes[node],
        "module": plan.names.modules[plan.names.node_modules[node]],
        "reason": arguments["reason"].item.text,
        "flops": arguments["flops"].item.real,
        "may_split_rows": any(item.flag for item in arguments["has_rows"].list.items),
    }


def _in_callers_names(plan: plan_pb2.Plan, expression: str) -> str:
    return re.sub(r"\bs(\d+)\b", lambda match: plan.names.symbols[int(match[1])].name, expression)


def named_tensors(plan: plan_pb2.Plan) -> list[tuple[str, str, plan_pb2.TensorType]]:
    """Name, attribute and type, under each name that a tensor has."""
    names, types = plan.names, [plan.types[index] for index in plan.tensors]
    return [
        *zip(names.tensors, names.targets, types, strict=True),
        *((other.name, other.target, types[other.tensor]) for other in names.others),
        *((unused.name, unused.target, unused.type) for unused in names.unused),
    ]


def _tensor(kind: plan_pb2.TensorType) -> dict[str, Any]:
    return {
        "shape": list(kind.shape),
        "dtype": kind.dtype,
        "layout": kind.layout,
        "local_shape": list(kind.local_shape),
    }


def _redistribution(plan: plan_pb2.Plan, edge: plan_pb2.Redistribution) -> dict[str, Any]:
    conversion = plan.conversions[edge.conversion]
    return {
        "tensor": plan.names.tensors[edge.tensor],
        "consumer": plan.names.nodes[edge.consumer] if edge.consumer >= 0 else None,
        "operand": edge.operand,
        "from": getattr(conversion, "from"),
        "to": conversion.to,
        "steps": _steps(conversion.steps),
        "backward_steps": _steps(conversion.backward_steps),
        "bytes": sum(step.bytes for step in conversion.steps),
    }


def _steps(steps: Sequence[plan_pb2.Step]) -> list[dict[str, Any]]:
    return [
        {
            "kind": plan_pb2.Step.Kind.Name(step.kind).lower(),
            "axes": list(step.axes),
            "to": step.to,
            "bytes": step.bytes,
            "seconds": step.seconds,
        }
        for step in steps
    ]


def _search_gap(plan: plan_pb2.Plan) -> float:
    """Before the simulator, the solver's objective was the step time itself."""
    if plan.search_seconds > 0 or not plan.step_seconds > 0:
        return plan.search_gap
    return 1 - plan.lower_bound_seconds / plan.step_seconds
