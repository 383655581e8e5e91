"""torchao's safetensors: the header describes each tensor subclass and lists its components."""

from __future__ import annotations

from collections import defaultdict

from trt_quant.checkpoints.config import Settings, parse_object
from trt_quant.checkpoints.folder import DOWNLOAD_AGAIN
from trt_quant.checkpoints.methods.base import Method, QuantizedLayer
from trt_quant.checkpoints.names import Names
from trt_quant.checkpoints.shards import Shards
from trt_quant.common.text import first_line
from trt_quant.detection.torchao.tensors import LayerQuantization, TensorParts, read_parts
from trt_quant.errors import TrtQuantError


def has_torchao_metadata(shards: Shards) -> bool:
    return any("tensor_names" in metadata for metadata in shards.metadata.values())


class TorchaoLayout(Method):
    def __init__(self, shards: Shards, names: Names) -> None:
        super().__init__()
        # The header may use the model's names while the keys use older ones, so go by module.
        self._subclasses: dict[str | None, dict[str, Settings]] = defaultdict(dict)
        seen: dict[str, str] = {}
        for path, metadata in shards.metadata.items():
            for name, text in metadata.items():
                if not isinstance(text, str) or '"_type"' not in text or seen.get(name) == text:
                    continue
                if name in seen:
                    cause = f"{name} is described twice, and differently, in the shards' headers"
                    raise TrtQuantError(cause, where=str(path), remedy=DOWNLOAD_AGAIN)
                seen[name] = text
                described = Settings(path, parse_object(text, path), f"{name}: ")
                if described.get("_type", str) != "Tensor":
                    self._subclasses[names.module(name)][name.rpartition(".")[2]] = described

    def read(self, layer: QuantizedLayer) -> dict[str, LayerQuantization]:
        return {
            parameter: _read(layer, parameter, described)
            for parameter, described in self._subclasses.get(layer.name, {}).items()
            # A tied weight is described but not stored. If it is not tied, the loader finds it missing.
            if any(part.startswith(f"_{parameter}_") for part in layer.keys)
        }


def _read(layer: QuantizedLayer, parameter: str, described: Settings) -> LayerQuantization:
    components = described.strings("_tensor_data_names")
    for component in components:
        if components.count(component) > 1:
            raise layer.error(f"_{parameter}_{component}", "appears twice in the header's list of components")
    tensors = {component: layer.take(f"_{parameter}_{component}") for component in components}
    file = (
        layer.shards.entries[layer.keys[f"_{parameter}_{components[0]}"]].file if tensors else described.file
    )
    where = f"{file}: {layer.stored_name}.{parameter}"
    try:
        return read_parts(TensorParts.of_metadata(described.values, tensors), where)
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        cause = f"the header's description doesn't fit the stored components ({first_line(error)})"
        raise TrtQuantError(cause, where=where, remedy=DOWNLOAD_AGAIN) from error
