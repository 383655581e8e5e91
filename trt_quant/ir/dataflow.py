"""Follows values between layers, to find where a Q/DQ must stand for TensorRT to fuse it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from torch import Tensor, fx

from trt_quant.ir.operators import ACTIVATIONS, ARITHMETIC, MOVES, operator_of


def selects_values(node: fx.Node) -> bool:
    """Whether the call only picks among its input's values.

    Concatenation and max pooling commute with a Q/DQ, so one scale on both sides costs nothing.
    """
    return operator_of(node) in ("cat", "concat", "concatenate") or "max_pool" in operator_of(node)


def averages_values(node: fx.Node) -> bool:
    """Whether the call is an average pool, which needs a Q/DQ on both sides to run in low precision."""
    name = operator_of(node)
    return "avg_pool" in name or (name == "mean" and node.all_input_nodes[0].meta["val"].dim() > 3)


def tensor_users(node: fx.Node) -> list[fx.Node]:
    """Return the node's users, without those that only read its shape or check its type."""
    return [user for user in node.users if not operator_of(user).startswith(("sym_", "assert_"))]


def downstream_of(sources: Iterable[fx.Node]) -> set[fx.Node]:
    """Return the nodes, and all that depend on any of them."""
    found = set(pending := list(sources))
    while pending:
        users = pending.pop().users.keys() - found
        found |= users
        pending += users
    return found


def consumers(
    node: fx.Node, passes: Callable[[fx.Node], bool] = lambda _: False
) -> Iterator[tuple[fx.Node, fx.Node]]:
    """Yield each call that computes with the node's values, and the operand that it reads them from.

    It looks through `MOVES`, and through any call for which `passes` is true.
    """
    for user in tensor_users(node):
        if operator_of(user) in MOVES or passes(user):
            yield from consumers(user, passes)
        else:
            yield node, user


@dataclass(frozen=True)
class Residual:
    """A residual connection after a quantized layer.

    TensorRT fuses `add` into `layer`, whose result stays in low precision only if `skip` is quantized.
    """

    add: fx.Node
    layer: fx.Node
    skip: fx.Node


class Dataflow:
    """The paths between a graph's quantized layers.

    `depths` has the nodes that depend on the inputs. The caller fills `layers` with the quantized ones.
    """

    def __init__(self, graph: fx.Graph, is_quantizer: Callable[[fx.Node], bool] = lambda _: False) -> None:
        self.layers: set[fx.Node] = set()
        self.depths: dict[fx.Node, int] = {}
        self._is_quantizer = is_quantizer
        for node in graph.nodes:
            before = [self.depths[argument] for argument in node.all_input_nodes if argument in self.depths]
            if before or node.op == "placeholder":
                self.depths[node] = max(before, default=0) + 1

    def activations(self, node: fx.Node) -> list[fx.Node]:
        """Return the node's arguments that are neither constants nor sizes."""
        varying = (argument for argument in node.all_input_nodes if argument in self.depths)
        return [
            argument for argument in varying if isinstance(argument.meta.get("val"), Tensor | tuple | list)
        ]

    def layer_behind(self, node: fx.Node) -> fx.Node | None:
        """Return the quantized layer that the node fuses into, across batch norm, bias and activation."""
        while len(tensor_users(node)) == 1:
            if node in self.layers:
                return node
            name, before = operator_of(node), self.activations(node)
            if len(before) != 1 or not (name in MOVES | ACTIVATIONS | ARITHMETIC or "batch_norm" in name):
                break
            node = before[0]
        return None

    def residuals(self) -> Iterator[Residual]:
        for add in self.depths:
            operands = self.activations(add) if operator_of(add) == "add" else []
            if len(operands) != 2 or len({str(getattr(o.meta["val"], "shape", o)) for o in operands}) != 1:
                continue
            # Of two branches that both end in a layer, the shorter is the skip.
            for branch, skip in sorted((operands, operands[::-1]), key=lambda pair: -self.depths[pair[0]]):
                layer = self.layer_behind(branch)
                # A transformer's sum goes on to a norm in float, so quantizing its skip would gain nothing.
                if layer is not None and ("conv" in operator_of(layer) or self._feeds_a_layer(add)):
                    yield Residual(add, layer, skip)
                    break

    def _feeds_a_layer(self, node: fx.Node) -> bool:
        found = consumers(node, lambda user: operator_of(user) in ACTIVATIONS or self._is_quantizer(user))
        return any(user in self.layers for _, user in found)
