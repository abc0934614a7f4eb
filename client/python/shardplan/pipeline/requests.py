"""What a running model asks of the daemon, once its first plan has spread it over the mesh."""

from collections.abc import Sequence

from shardplan.errors import InputError
from shardplan.v1 import plan_pb2


def chooses_spread(options: plan_pb2.PlanOptions) -> bool:
    """Whether the daemon may choose stages or microbatches."""
    return options.pipeline not in ("", "never") or bool(options.global_batch)


def keep_spread(options: plan_pb2.PlanOptions, plan: plan_pb2.Plan, mesh: Sequence[int]) -> None:
    """Makes later plans, for eval() or other sizes, leave every parameter on its stage."""
    if not chooses_spread(options):
        return
    if tuple(plan.mesh) != tuple(mesh):
        raise InputError(
            f"the plan is for mesh {tuple(plan.mesh)}, not {tuple(mesh)}; stages lie along axis 0"
        )
    _clear(options)
    options.microbatches, pipeline = plan.options.microbatches, plan.pipeline
    if not plan.HasField("pipeline"):
        return
    options.pipeline, options.schedule = str(len(pipeline.stages)), pipeline.schedule
    options.stage_chunks = len(pipeline.chunks) // len(pipeline.stages)
    tied = {tie.tensor for tie in pipeline.ties}
    for chunk in pipeline.chunks[1:]:
        own = (tensor for tensor in chunk.tensors if tensor not in tied)
        parameters = (
            t for t in own if plan.types[plan.tensors[t]].kind == plan_pb2.TensorType.PARAMETER
        )
        module = plan.names.modules[plan.names.node_modules[chunk.first_node]]
        options.cut.append(next((plan.names.targets[t] for t in parameters), module))


def without_pipeline(options: plan_pb2.PlanOptions, reason: str) -> None:
    """For a model that runs eagerly as a whole, and so takes its batch at once."""
    if options.pipeline not in ("", "never", "auto"):
        raise InputError(f"a pipeline needs a model that can be traced, but {reason}")
    _clear(options)


def _clear(options: plan_pb2.PlanOptions) -> None:
    for name in ("global_batch", "pipeline", "schedule", "stage_chunks", "cut"):
        options.ClearField(name)
