"""Maps each kernel to the calls and layers that it computes, and estimates its time at the opt shapes.

The list shows a dynamic size as -1, and may have merged or reordered dimensions. So each operand is
matched, by its fixed sizes, with a value of the graph that the kernel reads or writes.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx
from torch.utils import _pytree as pytree

from trt_quant.compiler.export.shapes import SymbolRanges
from trt_quant.compiler.partition import Stage
from trt_quant.formats.ops import DEQUANTIZE
from trt_quant.ir.custom_ops import GEMV
from trt_quant.ir.graph import fake_of, module_path
from trt_quant.ir.marks import marks
from trt_quant.ir.operators import ATTENTION, operator_of
from trt_quant.report.kernels import Cost, Kernel
from trt_quant.runtime.engine import Engine
from trt_quant.runtime.memory import kv_cache_outputs, scratch_bytes
from trt_quant.runtime.program import Block
from trt_quant.signature.signature import TensorSpec
from trt_quant.targets.cost import cached_bytes, estimate_ms
from trt_quant.targets.gpus import Gpu
from trt_quant.targets.toolchain import Toolchain
from trt_quant.upstream.kernel_list import FLOAT_TYPES, PACKED_TYPES, KernelList, KernelOperand, ListedKernel

_COMPUTING = ("matmul", "convolution", "attention")


@dataclass(frozen=True, eq=False)
class Launch:
    """A kernel, the calls that it came from, and the layers among them that it computes.

    `cached` of its bytes go no further than the L2 cache.
    """

    kernel: ListedKernel
    nodes: list[fx.Node]
    layers: list[fx.Node]
    multiply_adds: int
    cached: float

    @property
    def operands(self) -> list[KernelOperand]:
        """The kernel's two main operands: the first input, and the largest of the rest."""
        first, *rest = *self.kernel.inputs, *self.kernel.constants
        # An attention's mask may be larger than its keys.
        return [
            first,
            *(rest[:1] if self.kernel.kind == "attention" else sorted(rest, key=lambda one: -one.count)[:1]),
        ]

    @property
    def precision(self) -> str:
        """The type that it computes in.

        A kernel with one quantized operand dequantizes it to the other's type. A product and a sum are FP32.
        """
        if self.kernel.passes:
            return "float32"
        types = [operand.type for operand in self.operands]
        return next((name for name in types if name in FLOAT_TYPES), types[0])


class Launches:
    """The kernels of all engines, in order. There are none unless each engine has a list.

    Attributes:
        weight_bytes: Of the weights as the builder stores them, if it says.
    """

    def __init__(
        self,
        stages: Sequence[Stage],
        lists: Sequence[KernelList | None],
        body: Block,
        ranges: SymbolRanges,
        toolchain: Toolchain,
    ) -> None:
        self.gpu = toolchain.gpu
        self.all: list[Launch] = []
        self.cost: Cost | None = None
        self.weight_bytes = total([listed and listed.weight_bytes for listed in lists])
        self._of_node: dict[fx.Node, list[Launch]] = defaultdict(list)
        known = [listed for listed in lists if listed is not None]
        if not known or len(known) < len(lists):
            return
        for stage, listed, engine in zip(stages, known, body.engines, strict=True):
            nodes = {node.name: node for node in stage.nodes}
            kernels = at_optimum(listed.kernels, nodes, (*engine.inputs, *engine.outputs), ranges)
            kernels = [_with_passes(_in_place(kernel, engine), nodes, ranges) for kernel in kernels]
            self.all += _launches(kernels, nodes, self.gpu)
        for launch in self.all:
            for node in launch.nodes:
                self._of_node[node].append(launch)
        self.cost = Cost(
            launches=len(self.all),
            bytes_moved=sum(launch.kernel.bytes_moved for launch in self.all),
            estimated_ms=sum(map(self.estimate_ms, self.all)),
            gpu=self.gpu.name,
            scratch_bytes=scratch_bytes(body, [listed.scratch_bytes for listed in known]),
        )

    def of(self, node: object) -> list[Launch]:
        """Return the kernels that do any of a call's work."""
        return self._of_node.get(node, [])

    def computing(self, layer: fx.Node) -> list[Launch]:
        """Return the kernels that do a layer's arithmetic."""
        return [launch for launch in self.of(layer) if layer in launch.layers and launch.kernel.inputs]

    def precision_of(self, layer: fx.Node) -> str | None:
        """Return the types that the layer computes in, as the report names them."""
        short = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
        found = (launch.precision for launch in self.computing(layer) if launch.multiply_adds)
        return ", ".join(dict.fromkeys(short.get(name, name) for name in found)) or None

    def estimate_ms(self, launch: Launch) -> float:
        precision = launch.precision if launch.multiply_adds and launch.kernel.inputs else "float16"
        return estimate_ms(
            self.gpu, launch.kernel.bytes_moved, launch.multiply_adds, precision, launch.cached
        )

    def rows(self) -> list[Kernel]:
        """Return the kernels as the report has them."""
        return [
            Kernel(
                name=_readable(launch.kernel),
                kind=launch.kernel.kind,
                layers=_modules(launch),
                input_types=[operand.type for operand in launch.kernel.inputs],
                weight_types=[operand.type for operand in launch.kernel.constants if operand.count > 1],
                output_types=[operand.type for operand in launch.kernel.outputs],
                bytes_moved=launch.kernel.bytes_moved,
                multiply_adds=launch.multiply_adds,
                estimated_ms=self.estimate_ms(launch),
            )
            for launch in self.all
        ]


def total(sizes: Sequence[Any]) -> int | None:
    """Return the sum, if every size is known."""
    return None if None in sizes else sum(sizes)


def _in_place(kernel: ListedKernel, engine: Engine) -> ListedKernel:
    """Count one slot of each cache that a kernel updates. The list has it all, read and written.

    A state is written whole, from a copy that an earlier kernel made.
    """
    updated = {one.name for one in kernel.outputs if one.name in engine.aliases}
    if not updated:
        return kernel
    unread = updated | {engine.aliases[name] for name in updated}
    slots = kv_cache_outputs(engine)
    return dataclasses.replace(
        kernel,
        inputs=tuple(one for one in kernel.inputs if one.name not in unread),
        outputs=tuple(
            one._replace(shape=(*one.shape[:-2], 1, one.shape[-1])) if one.name in slots else one
            for one in kernel.outputs
        ),
    )


def _with_passes(kernel: ListedKernel, nodes: Mapping[str, fx.Node], ranges: SymbolRanges) -> ListedKernel:
    """Count the weight of a product and a sum once for each row. A row reads one of a stack of experts."""
    passes: dict[str, float] = {}
    for layer in (nodes[name] for name in kernel.tags if name in nodes and _is_gemv_of(kernel, nodes[name])):
        weight: Any = layer.args[1]
        rows, counts = math.prod(map(ranges.optimum, fake_of(layer).shape[:-1])), _stored_counts(weight)
        while fake_of(weight).dim() > 3:
            weight = weight.args[0]
        matrices = fake_of(weight).shape[:-2].numel()
        passes |= {one.name: rows / matrices for one in kernel.constants if one.count in counts}
    return dataclasses.replace(kernel, passes=passes)


def _is_gemv_of(kernel: ListedKernel, layer: fx.Node) -> bool:
    """A cast or a reshape of the layer's may be in a kernel that doesn't read its weight."""
    if layer.target is not GEMV or not kernel.inputs:
        return False
    # A matrix of one row is as large as a norm's weight. Only a stack of experts may be float.
    is_stack = fake_of(layer.args[1]).dim() > 2
    counts = (one.count for one in kernel.constants if is_stack or one.type in PACKED_TYPES)
    return max(_stored_counts(layer.args[1]), default=0) in counts


def _stored_counts(weight: Any) -> set[int]:
    """Return the number of values in each constant that makes up a weight: its codes, scales and offsets."""
    fake = fake_of(weight)
    if weight.target is DEQUANTIZE:
        return {fake.numel(), fake_of(weight.args[1]).numel()}
    if weight.op == "get_attr":
        return {fake.numel()}
    parts = (one for one in weight.all_input_nodes if isinstance(fake_of(one), Tensor))
    return {count for one in parts if fake_of(one).is_floating_point() for count in _stored_counts(one)}


def _launches(kernels: Sequence[ListedKernel], nodes: Mapping[str, fx.Node], gpu: Gpu) -> list[Launch]:
    members = [[nodes[name] for name in kernel.tags if name in nodes] for kernel in kernels]
    # The kernel that applies a layer's scales or bias names the layer too.
    doing: dict[fx.Node, list[int]] = defaultdict(list)
    for index, own in enumerate(members):
        for layer in (node for node in own if marks(node).decisions):
            doing[layer].append(index)
    for layer, indices in doing.items():
        reading = [index for index in indices if kernels[index].inputs]
        if layer.target is GEMV:
            computing = [index for index in indices if _is_gemv_of(kernels[index], layer)][:1]
        else:
            computing = [i for i in indices if kernels[i].kind in _COMPUTING and not kernels[i].passes]
        doing[layer] = computing or reading[:1]
    launches, cached = [], cached_bytes(gpu, [kernel.traffic for kernel in kernels])
    for index, (kernel, own) in enumerate(zip(kernels, members, strict=True)):
        layers = [node for node in own if index in doing.get(node, ())]
        work = sum(one.multiply_adds // len(doing[node]) for node in layers for one in marks(node).decisions)
        launches.append(Launch(kernel, own, layers, work, cached[index]))
    return launches


def _modules(launch: Launch) -> list[str]:
    """Name the modules that a kernel belongs to. Layers that it computes come before their quantizers."""
    computing = launch.layers if launch.kernel.kind in _COMPUTING else []
    names = (
        name
        for node in sorted(computing or launch.nodes)
        for name in [one.module for one in marks(node).decisions] or [module_path(node)]
    )
    return list(dict.fromkeys(names))


def _readable(kernel: ListedKernel) -> str:
    """Return a short name. A library kernel's own only repeats the network's layers."""
    return kernel.layer_type if kernel.layer_type in ("gemm", "correlation") else kernel.name


def at_optimum(
    kernels: Sequence[ListedKernel],
    nodes: Mapping[str, fx.Node],
    inputs: Sequence[TensorSpec],
    ranges: SymbolRanges,
) -> list[ListedKernel]:
    """Return the kernels with no -1 in any shape. `nodes` has the engine's calls by name."""
    counts = {spec.name: math.prod(spec.opt_shape) for spec in inputs}
    # For each tensor with dynamic dimensions, the fixed part of its count, and the whole.
    known = {
        spec.name: (_fixed_count(-1 if s.min != s.max else s.min for s in spec.dimensions), counts[spec.name])
        for spec in inputs
    }

    def resolve(operand: KernelOperand, likely: list[Any], others: list[Any]) -> KernelOperand:
        if -1 not in operand.shape:
            return operand
        if known.get(operand.name, (None,))[0] != operand.count:
            known[operand.name] = operand.count, _count(operand, likely, others, ranges)
        first = operand.shape.index(-1)
        open_part = known[operand.name][1] // max(operand.count, 1)
        return operand._replace(
            shape=tuple(open_part if i == first else abs(s) for i, s in enumerate(operand.shape))
        )

    resolved = []
    for kernel in kernels:
        own = dict.fromkeys(nodes[name] for name in kernel.tags if name in nodes)
        read = _open_shapes((one for node in own for one in node.all_input_nodes if one not in own), ranges)
        written = _open_shapes((node for node in own if any(user not in own for user in node.users)), ranges)
        inside = _open_shapes(own, ranges)
        reads = [resolve(one, read, inside) for one in kernel.inputs]
        writes = [resolve(one, written, [*inside, *read]) for one in kernel.outputs]
        resolved.append(dataclasses.replace(kernel, inputs=tuple(reads), outputs=tuple(writes)))
    return resolved


def _open_shapes(nodes: Iterable[fx.Node], ranges: SymbolRanges) -> list[Any]:
    """Return the shapes with a dynamic size, among the nodes' values and any attention's scores."""
    shapes: list[Any] = []
    for node in nodes:
        shapes += [fake.shape for fake in pytree.tree_leaves(fake_of(node)) if isinstance(fake, Tensor)]
        if operator_of(node) == ATTENTION:
            shapes.append((*fake_of(node).shape[:-1], fake_of(node.args[1]).shape[-2]))
    shapes = [tuple(map(ranges.fixed, shape)) for shape in shapes]
    return [shape for shape in shapes if not all(isinstance(size, int) for size in shape)]


def _count(operand: KernelOperand, likely: list[Any], others: list[Any], ranges: SymbolRanges) -> int:
    """Return the operand's number of values, from the candidate shape that is most like its own.

    The `likely` shapes are those at the kernel's boundary. One of the `others` must fit better than they do.
    """

    def metadata(shape: Any) -> tuple[bool, ...]:
        fixed, varying = _fixed_count(shape), sum(not isinstance(size, int) for size in shape)
        is_equal, is_merged = fixed == operand.count, fixed % max(operand.count, 1) == 0
        listed = operand.shape.count(-1)
        return (
            is_equal and varying == listed,
            is_equal and varying > listed,
            is_merged and varying >= listed,
            varying == listed,
        )

    if not (candidates := [*likely, *others]):
        return operand.count
    index = max(range(len(candidates)), key=lambda index: metadata(candidates[index]))
    best = candidates[index]
    if index < len(likely):
        # Two operands of one pattern, such as queries and keys, are two different values.
        likely.append(likely.pop(index))
    whole = math.prod(map(ranges.optimum, best))
    return whole if any(metadata(best)[:3]) else operand.count * whole // max(_fixed_count(best), 1)


def _fixed_count(shape: Iterable[Any]) -> int:
    return math.prod(size for size in shape if isinstance(size, int) and size >= 0)
