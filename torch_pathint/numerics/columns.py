"""A compiler pass that takes a short state apart into its coordinates.

Users unbind a state, work on its coordinates and stack the result. Inductor then loops over the
short last axis, and stores the state between steps. Carrying the coordinates separately through
the operations between one stack and the next unbind leaves one plain loop over the particles.
"""

import functools
from typing import Any

import torch
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.virtualized import V
from torch.fx import Graph, Node
from torch.fx.node import map_arg

aten = torch.ops.aten
_WIDEST = 6
_RESHAPES = (aten.view.default, aten.reshape.default, aten.expand.default)


def _shape(node: Any) -> tuple[Any, ...]:
    return tuple(getattr(node.meta.get("val"), "shape", ())) if isinstance(node, Node) else ()


def _narrow(node: Any) -> bool:
    shape = _shape(node)
    return len(shape) > 1 and isinstance(shape[-1], int) and 0 < shape[-1] <= _WIDEST


def _last(axis: Any, of: Any) -> bool:
    return axis in (-1, [-1], len(_shape(of)) - 1, [len(_shape(of)) - 1])


class SplitColumns(CustomGraphPass):
    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,))

    def __call__(self, graph: Graph) -> None:
        if any(
            getattr(getattr(n.target, "_schema", None), "is_mutable", False) for n in graph.nodes
        ):
            return  # columns are read late, and so might see the change
        splitter = _Splitter(graph)
        for node in list(graph.nodes):
            with graph.inserting_before(node):
                splitter.visit(node)
        graph.eliminate_dead_code()


class _Splitter:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.split: dict[Node, list[Node]] = {}  # values that now exist as columns alone
        self.joined = functools.cache(self._join)
        self.selected = functools.cache(lambda node, i: self.call(aten.select.int, node, -1, i))

    def call(self, op: Any, *args: Any, **kwargs: Any) -> Node:
        node = self.graph.call_function(op, args, kwargs)
        with V.fake_mode:
            node.meta["val"] = op(*map_arg(args, lambda arg: arg.meta["val"]), **kwargs)
        return node

    def column(self, i: int, node: Node) -> Node:
        """Coordinate i of a value that broadcasts."""
        if not _shape(node):
            return node
        i = i if _shape(node)[-1] != 1 else 0
        return self.split[node][i] if node in self.split else self.selected(node, i)

    def _join(self, node: Node) -> Node:
        parts = [self.call(aten.unsqueeze.default, part, -1) for part in self.split[node]]
        return parts[0] if len(parts) == 1 else self.call(aten.cat.default, parts, -1)

    def visit(self, node: Node) -> None:
        source, *rest = node.args or (None,)
        if (
            node.target is aten.unbind.int
            and source in self.split
            and rest
            and _last(rest[0], source)
        ):
            for item in list(node.users):
                item.replace_all_uses_with(self.split[source][item.args[1]])  # type: ignore
            return
        result = self.rewritten(node) if isinstance(node.target, torch._ops.OpOverload) else None
        first = result[0] if isinstance(result, list) else result
        if first is None or first.meta["val"].dtype != node.meta["val"].dtype:
            for whole in node.all_input_nodes:
                if whole in self.split:
                    node.replace_input_with(whole, self.joined(whole))
        elif isinstance(result, list):
            self.split[node] = result
        else:
            node.replace_all_uses_with(first)

    def rewritten(self, node: Node) -> list[Node] | Node | None:
        """The node's columns, or an equal node made from columns; None if no rule applies."""
        op: Any = node.target
        args: Any = node.args
        if _narrow(node) and op is aten.unsqueeze.default and _last(args[1], node):
            return [self.joined(args[0]) if args[0] in self.split else args[0]]
        if _narrow(node) and op is aten.cat.default and len(args) > 1 and _last(args[1], node):
            if any(part.meta["val"].dtype != node.meta["val"].dtype for part in args[0]):
                return None
            return [self.column(i, part) for part in args[0] for i in range(_shape(part)[-1])]
        if not any(source in self.split for source in node.all_input_nodes):
            return None
        plain = node.kwargs.get("memory_format") in (
            None,
            torch.contiguous_format,
            torch.preserve_format,
        )
        if torch.Tag.pointwise in op.tags and _narrow(node) and plain:
            picks = (functools.partial(self.column, i) for i in range(_shape(node)[-1]))
            return [self.call(op, *map_arg(args, pick), **node.kwargs) for pick in picks]
        if not isinstance(args[0], Node) or (parts := self.split.get(args[0])) is None:
            return None
        if op in _RESHAPES and _narrow(node) and _shape(node)[-1] == len(parts):
            op = op if op is aten.expand.default else aten.reshape.default
            return [self.call(op, part, args[1][:-1]) for part in parts]
        if len(args) < 2 or not _last(args[1], args[0]):
            return None
        if op is aten.select.int:
            return parts[args[2]]
        if op is aten.slice.Tensor and _narrow(node):
            return parts[slice(*(*args[2:], None, None, None)[:3])]
        if len(_shape(node)) < len(_shape(args[0])) and op.overloadpacket in (
            aten.sum,
            aten.squeeze,
        ):
            return functools.reduce(functools.partial(self.call, aten.add.Tensor), parts)
        return None
