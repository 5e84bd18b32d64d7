"""
Finds the ops for which it matters where a graph input starts in its storage.

A compiled graph addresses an input from its first element, so neither a guard nor a cache
key has its storage offset. An explicit offset of as_strided counts from the start of the
storage instead, and is converted with the offset that the input had during tracing.
"""

from collections.abc import Iterator

from torch.fx import GraphModule, Node
from torch.nn import Module


# The position of the storage_offset argument
_POSITIONS = {
    "as_strided": 3,
    "as_strided_": 3,
    "as_strided_copy": 3,
    "as_strided_scatter": 4,
}


def has_explicit_offset(node: Node) -> bool:
    """Works on the nodes of Dynamo and of AOTAutograd."""
    if node.op not in ("call_function", "call_method"):
        return False
    target = getattr(node.target, "overloadpacket", node.target)
    position = _POSITIONS.get(str(getattr(target, "__name__", target)))
    offsets = [v for k, v in node.kwargs.items() if k.endswith("storage_offset")]
    if position is not None:
        offsets += node.args[position : position + 1]
    return any(offset is not None for offset in offsets)


def nodes_with_explicit_offset(module: Module) -> Iterator[Node]:
    for child in module.modules():
        if isinstance(child, GraphModule):
            yield from filter(has_explicit_offset, child.graph.nodes)
