"""torch.fx's partitioner, asked what shardplan is asked."""

import operator

from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support


def fx_partitions(graph_module, unsupported, allow_single_node):
    """Each partition's node names, without getitems."""

    def is_supported(_, node):
        while node.target is operator.getitem:
            node = node.args[0]
        return node.op == "call_function" and str(node.target) not in unsupported

    partitioner = CapabilityBasedPartitioner(
        graph_module, create_op_support(is_supported), allow_single_node
    )
    return [
        [node.name for node in partition.nodes if node.target is not operator.getitem]
        for partition in partitioner.propose_partitions()
    ]
