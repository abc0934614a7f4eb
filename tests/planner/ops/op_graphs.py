"""A case as a graph of one op, with neighbours that bring out all of its strategies."""

import itertools

from op_cases import tensors_of

from shardplan.v1 import graph_pb2, planner_pb2

NODE = "subject"
_FIELDS = {bool: "flag", int: "integer", float: "real", str: "text"}


def _item(value, names):
    if value is None:
        return graph_pb2.Item(none=True)
    if not isinstance(value, dict):
        return graph_pb2.Item(**{_FIELDS[type(value)]: value})
    ((tag, content),) = value.items()
    if tag == "float":
        return graph_pb2.Item(real=float(content))
    return graph_pb2.Item(**{tag: next(names) if tag == "tensor" else content})


def _add_node(body, name, op, args, operands, result_count=1):
    node, names = body.nodes.add(name=name, op=op), iter(operands)
    for key, value in args.items():
        argument = node.arguments.add(name=key)
        if isinstance(value, list):
            argument.list.SetInParent()
            argument.list.items.extend(_item(item, names) for item in value)
        else:
            argument.item.CopyFrom(_item(value, names))
    for i in range(result_count):
        node.results.add(name=f"{name}_{i}" if i else name)
    return name


def _add_source(body, meta, shape):
    """Parameters and buffers, since an op that reads nothing else has the most strategies."""
    name = f"source{len(body.inputs)}"
    kind = graph_pb2.Input.PARAMETER if meta["requires_grad"] else graph_pb2.Input.BUFFER
    source = body.inputs.add(name=name, target=name, kind=kind)
    source.meta.dtype, source.meta.requires_grad = meta["dtype"], meta["requires_grad"]
    source.meta.shape.extend(graph_pb2.Size(value=size) for size in shape)
    return name


TENSOR = {"tensor": None}


def summed(body, name, meta):
    """The operand is a sum, so it may arrive partial."""
    if not meta["requires_grad"]:
        return _add_source(body, meta, meta["shape"])
    terms = _add_source(body, meta, [2, *meta["shape"]])
    return _add_node(body, name, "aten.sum.dim_IntList", {"self": TENSOR, "dim": [0]}, [terms])


def _is_statistic(meta):
    """An op may write such an operand, which must then be a buffer itself."""
    return not meta["requires_grad"] and len(meta["shape"]) == 1 and "float" in meta["dtype"]


def flattened(body, name, meta):
    """Each even dimension is a flattened pair, so either factor may be split."""
    if _is_statistic(meta):
        return _add_source(body, meta, meta["shape"])
    pairs = [[2, size // 2] if size % 2 == 0 and size > 2 else [size] for size in meta["shape"]]
    source = _add_source(body, meta, list(itertools.chain(*pairs)))
    args = {"self": TENSOR, "shape": meta["shape"]}
    return _add_node(body, name, "aten.reshape.default", args, [source])


def fused(body, name, meta):
    """The last dimension that allows it is two unequal sections, which may be split each."""
    shape = meta["shape"]
    dims = [dim for dim, size in enumerate(shape) if size % 2 == 0 and size >= 6]
    if not dims or _is_statistic(meta):
        return _add_source(body, meta, shape)
    dim = dims[-1]
    sizes = (shape[dim] - 2, 2)
    parts = [_add_source(body, meta, [*shape[:dim], size, *shape[dim + 1 :]]) for size in sizes]
    return _add_node(body, name, "aten.cat.default", {"tensors": [TENSOR] * 2, "dim": dim}, parts)


def graph_of(case, result_count, make_operand=summed):
    graph = graph_pb2.Graph(ties_known=True)
    body = graph.bodies.add()
    operands = [make_operand(body, f"x{i}", meta) for i, meta in enumerate(tensors_of(case))]
    _add_node(body, NODE, case["op"], case["args"], operands, result_count)
    body.outputs.extend(graph_pb2.Item(tensor=result.name) for result in body.nodes[-1].results)
    return graph


def list_strategies(daemon, reference, mesh, make_operand=summed, rule=None):
    """One of each that differs in what the op itself does."""
    graph = graph_of(reference.case, len(reference.results), make_operand)
    request = planner_pb2.StrategiesRequest(graph=graph, mesh=mesh, node=NODE)
    if rule:
        request.graph_options.rules.add(op=reference.case["op"], rule=rule)
    listed = daemon.call("Planner/ListStrategies", request).strategies
    return [each for each in listed if each.strategy.outputs == each.computed_outputs]
