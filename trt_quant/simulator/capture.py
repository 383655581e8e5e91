"""Takes a snapshot of a TensorRT ``INetworkDefinition``. The simulator's only use of TensorRT."""

from __future__ import annotations

import contextlib
import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trt_quant.simulator.elements import PACKED, TORCH_DTYPES, storage_dtype
from trt_quant.simulator.layer_table import DTYPE_NAMES, KIND_NAMES, LAYER_TABLE, Attribute
from trt_quant.simulator.network import Layer, Network, TensorType


class RecordedWeight(NamedTuple):
    """A weight of the first layer, at or after index ``position``, that has the attribute ``role``.

    Layers are found by position because their names repeat, and change after they are added.
    """

    position: int
    role: str
    tensor: torch.Tensor


def capture(network: Any, recorded: Iterable[RecordedWeight] | None = None) -> Network:
    """Describe the network as plain data that outlives it.

    ``recorded`` comes from the ``RecordingContext`` in which the network was made; the snapshot shares
    memory with those tensors. A layer that the simulator lacks is an error only when it is evaluated.
    """
    reader = _Reader(recorded or (), sys.modules[type(network).__module__])
    inputs = [reader.declare(network.get_input(index)) for index in range(network.num_inputs)]
    layers = [reader.read(network.get_layer(index), index) for index in range(network.num_layers)]
    outputs = [network.get_output(index).name for index in range(network.num_outputs)]
    return Network(inputs, outputs, [layer for layer in layers if layer is not None], reader.types)


class _Reader:
    def __init__(self, recorded: Iterable[RecordedWeight], bindings: Any) -> None:
        # The module that made the network: TensorRT and TensorRT-RTX each have their own.
        self._trt = bindings
        self.types: dict[str, TensorType] = {}
        self._recorded: dict[str, deque[RecordedWeight]] = defaultdict(deque)
        for entry in recorded:
            self._recorded[entry.role].append(entry)
        # TensorRT's names for loops and conditionals may repeat, so the objects tell them apart.
        self._regions: dict[Any, int] = {}

    def declare(self, tensor: Any) -> str:
        name = tensor.name
        self.types[name] = TensorType(_stated_shape(tensor), _plain(tensor.dtype))
        return name

    def read(self, layer: Any, position: int) -> Layer | None:
        # Activation and pooling layers reuse the name ``type`` for something else.
        layer_type = self._trt.ILayer.type.fget(layer).name
        kind = KIND_NAMES.get(layer_type, layer_type.lower())
        if kind == "attention_input":
            return None
        name, inputs = layer.name, _input_names(layer)
        outputs = [self.declare(layer.get_output(index)) for index in range(layer.num_outputs)]
        captured = Layer(name, kind, inputs, outputs)
        if kind in LAYER_TABLE:
            class_name, attributes = LAYER_TABLE[kind]
            with _viewed_as(layer, getattr(self._trt, class_name)):
                source = layer
                if kind == "attention":
                    source = layer.attention
                    captured.name, captured.inputs = source.name, _attention_inputs(source)
                for attribute in attributes:
                    self._read_attribute(source, attribute, captured, position)
        if kind == "shuffle":
            self._trim_permutations(captured)
        if kind == "gather":
            self._note_dynamic_axes(captured)
        return captured

    def _read_attribute(self, source: Any, attribute: Attribute, layer: Layer, position: int) -> None:
        # Releases of TensorRT differ in their attributes; the layer's default then applies.
        if not attribute.is_in_use(layer) or not hasattr(type(source), attribute.source):
            return
        try:
            value = getattr(source, attribute.source)
        except RuntimeError:
            # Reading a block shape that was never set raises.
            if attribute.name != "block_shape":
                raise
            return
        if attribute.name == "region":
            value = self._regions.setdefault(value, len(self._regions))
        elif isinstance(value, np.ndarray | self._trt.Weights):
            value = self._read_weights(value, attribute.source, layer, position)
        else:
            value = _plain(value)
        if value is not None:
            layer.attributes[attribute.name] = value

    def _read_weights(self, weights: Any, role: str, layer: Layer, position: int) -> Tensor | None:
        is_readable = isinstance(weights, np.ndarray)
        dtype = weights.dtype.name if is_readable else _plain(weights.dtype)
        if layer.kind == "constant":
            dtype = layer.attributes["dtype"] = self.types[layer.outputs[0]].dtype
        kept = self._take_recorded(role, position)
        if dtype not in TORCH_DTYPES:
            layer.attributes["unreadable"] = f"its {role} are of the unknown type {dtype}"
            return None
        stored = storage_dtype(dtype)
        if weights.size == 0:
            return torch.empty(0, dtype=stored) if layer.kind == "constant" else None
        size = (weights.size + 1) // 2 if dtype in PACKED else weights.size * stored.itemsize
        if (
            kept is not None
            and kept.nbytes == size
            and (not is_readable or kept.data_ptr() == weights.ctypes.data)
        ):
            # A view of one element can have any stride, which a view as another type refuses.
            flat = kept.detach().contiguous().as_strided((kept.numel(),), (1,))
            return flat.view(torch.uint8).view(stored)
        if is_readable:
            # This memory belongs to the network, or to whoever made it.
            return torch.from_numpy(weights.flatten()).view(stored)
        layer.attributes["unreadable"] = f"TensorRT doesn't give back {dtype} weights, and none were recorded"
        return None

    def _take_recorded(self, role: str, position: int) -> Tensor | None:
        waiting, latest = self._recorded[role], None
        while waiting and waiting[0].position <= position:
            latest = waiting.popleft().tensor
        return latest

    def _note_dynamic_axes(self, layer: Layer) -> None:
        """Note the axes on which a gather may not count from the end. Older files lack the attribute."""
        shape = getattr(self.types.get(layer.inputs[0] or ""), "shape", None) or ()
        if -1 in shape:
            layer.attributes["dynamic_axes"] = [axis for axis, size in enumerate(shape) if size == -1]

    def _trim_permutations(self, layer: Layer) -> None:
        """TensorRT pads a permutation to eight entries."""
        for key, name in ("first_transpose", layer.inputs[0]), ("second_transpose", layer.outputs[0]):
            order = layer.attributes.pop(key)
            stated = self.types.get(name or "")
            if stated is not None and stated.shape is not None:
                order = order[: len(stated.shape)]
            if order != list(range(len(order))):
                layer.attributes[key] = order


@contextlib.contextmanager
def _viewed_as(layer: Any, layer_class: type) -> Iterator[None]:
    """Expose a layer's own attributes. Others may hold the same Python object, so its class is put back."""
    original = layer.__class__
    layer.__class__ = layer_class
    try:
        yield
    finally:
        layer.__class__ = original


def _stated_shape(tensor: Any) -> tuple[int, ...] | None:
    """TensorRT states no shape for the output of a layer that it finds invalid."""
    try:
        shape = _plain(tensor.shape)
    except RuntimeError:
        return None
    return None if shape is None else tuple(shape)


def _names(tensors: Iterable[Any]) -> list[str | None]:
    names = [None if tensor is None else tensor.name for tensor in tensors]
    while names and names[-1] is None:
        names.pop()
    return names


def _input_names(layer: Any) -> list[str | None]:
    return _names(layer.get_input(index) for index in range(layer.num_inputs))


def _attention_inputs(attention: Any) -> list[str | None]:
    optional = ("mask", "normalization_quantize_scale", "query_lengths", "key_value_lengths")
    return _names([*map(attention.get_input, range(3)), *(getattr(attention, key, None) for key in optional)])


def _plain(value: Any) -> Any:
    """Turn one of TensorRT's values into numbers, strings and lists. None means that it is not set."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if type(value).__name__.startswith("Dims"):
        # Dims that are not set have a length of -1, on which len() raises.
        rank = value.__len__()
        return None if rank < 0 else [value[index] for index in range(rank)]
    if type(value).__name__ == "DataType":
        return DTYPE_NAMES.get(value.name, value.name.lower())
    if hasattr(value, "__members__"):
        return value.name.lower()
    return [value[index] for index in range(len(value))]
