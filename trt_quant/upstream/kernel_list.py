"""Reads the kernels of a plan from the builder's log, or from the engine inspector's JSON."""

from __future__ import annotations

import functools
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_TYPES = {  # Each name here, with its bytes and the words that TensorRT has for it.
    "fp4": (0.5, "fp4|e2m1"),
    "e8m0": (1, "e8m0"),
    "fp8": (1, "fp8|e4m3"),
    "int4": (0.5, "int4"),
    "uint8": (1, "uint8"),
    "int8": (1, "int8"),
    "int32": (4, "int32"),
    "int64": (8, "int64"),
    "bool": (1, "bool"),
    "bfloat16": (2, "bf16|bfloat16"),
    "float16": (2, "fp16|half|float16"),
    "float32": (4, "fp32|float"),
}
PACKED_TYPES = ("int8", "fp8", "int4", "fp4")
FLOAT_TYPES = ("float32", "float16", "bfloat16")

# Besides synchronizing, these are branches and arithmetic on sizes, which the host does.
_NOT_LAUNCHED = ("signal", "wait", "shape_call", "noop", "constant", "cjmp", "jmp")
_ON_THE_HOST = ("cast", "reshape", "add", "sub", "mul", "div")
_LINE = re.compile(
    r"Name: (.*?), LayerType: (\w+)(.*?)(?:, TacticName: (.*?), StreamId: \d+, Metadata: (.*))?"
)
_ROLE = re.compile(r", (Inputs|Constants|Outputs): ")
_TENSOR = re.compile(r"\{ Name: (.*?), Dimensions: \[(.*?)\],.*?Datatype: ([^,}]+)")
_TAG = re.compile(r"<(\w+)>")
_PROFILE = re.compile(r" \[profile \d+\]")
_REGION = re.compile(r"_myl(\d+)_\d+$")
_SCRATCH = re.compile(r"Total Activation Memory: (\d+)")
_WEIGHTS = re.compile(r"Total Weights Memory: (\d+)")


class KernelOperand(NamedTuple):
    """A tensor that a kernel reads or writes. A dynamic size is -1."""

    name: str
    shape: tuple[int, ...]
    type: str

    @property
    def count(self) -> int:  # type: ignore[override]
        return abs(math.prod(self.shape))

    @property
    def bytes(self) -> int:
        return math.ceil(self.count * (_TYPES[self.type][0] if self.type in _TYPES else 4))


@dataclass(frozen=True)
class ListedKernel:
    """A kernel as TensorRT lists it. `tags` name the calls of the graph that it came from; see `tag`.

    The list doesn't say that a kernel is a product and a sum. For one, `passes` has how many times it reads
    each part of the weight, by the operand's name.
    """

    name: str
    layer_type: str
    inputs: tuple[KernelOperand, ...]
    constants: tuple[KernelOperand, ...]
    outputs: tuple[KernelOperand, ...]
    tags: tuple[str, ...]
    passes: Mapping[str, float] = field(default_factory=dict)

    @property
    def kind(self) -> str:
        """See `report.Kernel.kind`."""
        layer_type = self.layer_type.lower()
        if re.search("_mha|_gemv_attn|attention$", self.name) and layer_type != "gemm":
            return "attention"
        if re.search("correlation|conv", layer_type):
            return "convolution"
        if self.passes or re.search("gemm|matrixmultiply|runtime_fusion", layer_type):
            return "matmul"
        reads_packed = any(constant.type in PACKED_TYPES for constant in self.constants)
        return "dequantize" if reads_packed and not self.inputs and "Gath" not in self.name else "other"

    @property
    def bytes_moved(self) -> int:
        return round(sum(size for sizes in self.traffic for size in sizes.values()))

    @property
    def traffic(self) -> tuple[dict[str, float], dict[str, float]]:
        """The bytes that the kernel reads, and those that it writes, by the tensor's name.

        A gather lists its whole table, but reads no more values than it writes.
        """
        written = max((output.count for output in self.outputs), default=0)
        gathers = "Gath" in self.name or self.layer_type == "Gather"

        def passes_over(operand: KernelOperand) -> float:
            if self.passes and (operand.name in self.passes or operand in self.inputs):
                return self.passes.get(operand.name, 1)
            return min(written / operand.count, 1) if gathers and operand.count else 1

        reads: dict[str, float] = defaultdict(float)
        for operand in (*self.inputs, *self.constants):
            reads[operand.name] += operand.bytes * passes_over(operand)
        return dict(reads), {output.name: output.bytes for output in self.outputs}


@dataclass(frozen=True)
class KernelList:
    kernels: list[ListedKernel]
    scratch_bytes: int | None = None
    weight_bytes: int | None = None


def tag(name: str) -> str:
    """Return the ``metadata`` for the layers of a call, by which its kernels can be found again."""
    return f"<{name}>"


def is_about_kernels(message: str) -> bool:
    return message.startswith(("Layers:", "Total Activation Memory", "Total Weights Memory"))


def read_log(messages: Iterable[str], profiles: int = 1) -> KernelList | None:
    """Read the VERBOSE messages of one build with DETAILED profiling. None if they list no kernels.

    Of several optimization profiles, it gives the last one's kernels, and the most scratch memory.
    """
    kernels, scratch, weights = None, None, None
    for message in messages:
        if found := _SCRATCH.match(message):
            scratch = max(int(found[1]), scratch or 0)
        elif found := _WEIGHTS.match(message):
            weights = int(found[1])
        elif message.startswith("Layers:"):
            lines = filter(None, map(_LINE.fullmatch, _PROFILE.sub("", message).splitlines()))
            kernels = [_from_line(*line.groups("")) for line in _of_last_profile(list(lines), profiles)]
    return _launched(kernels, scratch, weights)


def _of_last_profile(lines: list[re.Match[str]], profiles: int) -> list[re.Match[str]]:
    """The list has one profile after another. Each has as many regions, whose numbers end the names."""
    starts = {
        found[1]: index
        for index, line in reversed(list(enumerate(lines)))
        if (found := _REGION.search(line[1]))
    }
    if profiles == 1 or len(starts) < profiles:
        return lines
    return lines[sorted(starts.values())[-(len(starts) // profiles)] :]


def read_inspector(listing: str) -> KernelList | None:
    """Read the JSON of ``get_engine_information``.

    None if it has no details, as without DETAILED profiling.
    """
    try:
        return _launched([*map(_from_entry, json.loads(_PROFILE.sub("", listing), strict=False)["Layers"])])
    except (ValueError, KeyError, TypeError, AttributeError):
        return None


def _launched(kernels: list[ListedKernel] | None, *memory: int | None) -> KernelList | None:
    if not kernels or not any(kernel.outputs for kernel in kernels):
        return None
    return KernelList(
        [
            k
            for k in kernels
            if k.layer_type.lower() not in _NOT_LAUNCHED and k.layer_type not in _ON_THE_HOST
        ],
        *memory,
    )


def _from_line(name: str, layer_type: str, tensors: str, tactic: str, metadata: str) -> ListedKernel:
    parts = _ROLE.split(tensors)
    roles = {
        role: [
            KernelOperand(n, tuple(map(int, filter(None, s.split(",")))), _type(t))
            for n, s, t in _TENSOR.findall(text)
        ]
        for role, text in zip(parts[1::2], parts[2::2], strict=True)
    }
    return _kernel(name, layer_type, roles, metadata)


def _from_entry(entry: Mapping[str, Any]) -> ListedKernel:
    roles = {
        role: [
            KernelOperand(
                str(one.get("Name")),
                tuple(map(int, one.get("Dimensions", ()))),
                _type(str(one.get("Datatype") or one.get("Format/Datatype"))),
            )
            for one in entry.get(role, ())
        ]
        for role in ("Inputs", "Constants", "Outputs")
    }
    # Standard TensorRT's own layers list their weights separately.
    for role in ("Weights", "Bias"):
        if entry.get(role, {}).get("Count"):
            roles["Constants"].append(
                KernelOperand(role, (int(entry[role]["Count"]),), _type(entry[role]["Type"]))
            )
    return _kernel(str(entry["Name"]), str(entry["LayerType"]), roles, str(entry.get("Metadata", "")))


def _kernel(
    name: str, layer_type: str, roles: Mapping[str, list[KernelOperand]], metadata: str
) -> ListedKernel:
    # A kernel that uses a value twice lists it twice.
    inputs, constants, outputs = (
        tuple(dict.fromkeys(roles.get(role, ()))) for role in ("Inputs", "Constants", "Outputs")
    )
    name = re.sub(r"^__myl_|_myl\d+_\d+$", "", name)
    return ListedKernel(
        name, layer_type, inputs, constants, outputs, tuple(dict.fromkeys(_TAG.findall(metadata)))
    )


@functools.cache
def _type(stated: str) -> str:
    return next(
        (name for name, (_, words) in _TYPES.items() if re.search(words, stated, re.IGNORECASE)), stated
    )
