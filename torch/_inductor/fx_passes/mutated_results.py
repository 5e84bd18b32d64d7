"""
Replaces the results of an inplace or out= custom op with its mutated arguments.

FallbackKernel assumes that an op that can be auto-functionalized returns new buffers.
If the graph read such a result, the argument's buffer would be freed and reused while
the result is still alive.
"""

from torch._library.utils import is_builtin, is_inplace, is_out, zip_schema
from torch._ops import OpOverload
from torch.fx import Graph


def read_results_from_arguments(graph: Graph) -> None:
    for node in list(graph.nodes):
        op = node.target
        if not isinstance(op, OpOverload) or is_builtin(op):
            continue
        if not (is_inplace(op) or is_out(op)):
            continue
        arguments = zip_schema(op._schema, node.args, node.kwargs)
        written = [value for info, value in arguments if info.is_write]
        if len(written) == 1:
            node.replace_all_uses_with(written[0])
            continue
        for item in list(node.users):
            item.replace_all_uses_with(written[item.args[1]])
            graph.erase_node(item)
