"""`CompiledModule.save`."""

from __future__ import annotations

import dataclasses
import itertools
import os
import zipfile
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from trt_quant import installed
from trt_quant.errors import TrtQuantError
from trt_quant.runtime.engine import Engine
from trt_quant.runtime.program import Program, TorchCall
from trt_quant.runtime.signature import FixedValue, Signature, TensorSpec
from trt_quant.saving import structures, values
from trt_quant.saving.archive import ArchiveWriter
from trt_quant.saving.atomic import FilePath, replacing

if TYPE_CHECKING:
    from trt_quant.runtime.compiled import CompiledModule


def save(compiled: CompiledModule, path: FilePath, simulator: bool, *, durable: bool = True) -> None:
    with replacing(path, durable=durable) as stream, zipfile.ZipFile(stream, "w") as zipped:
        archive = ArchiveWriter(zipped)
        try:
            manifest = {
                "libraries": compiled._libraries or installed.library_versions(),
                "report": compiled.report.to_dict(),
                "signature": _signature(compiled._signature),
                "program": _ProgramWriter(archive, simulator).program(compiled._program),
                "attachments": {
                    name: archive.add(f"attachments/{index}", content)
                    for index, (name, content) in enumerate(compiled._attachments.items())
                },
            }
            archive.add_manifest(manifest)
        except TrtQuantError as error:
            error.where = error.where or os.fspath(path)
            raise


def _signature(signature: Signature) -> dict[str, Any]:
    return {
        "positional": signature.positional,
        "arguments": {name: structures.encode(item) for name, item in signature.arguments.items()},
        "inputs": [_spec(spec) for spec in signature.inputs],
        "output_structure": structures.encode(signature.output_structure),
        "rows_mix_at": signature.rows_mix_at,
    }


def _spec(spec: TensorSpec | FixedValue) -> dict[str, Any]:
    if isinstance(spec, FixedValue):
        return {"name": spec.name, "fixed": values.encode(spec.value)}
    return {**vars(spec), "dtype": values.torch_name(spec.dtype)}


class _ProgramWriter:
    def __init__(self, archive: ArchiveWriter, simulator: bool) -> None:
        self._archive = archive
        self._simulator = simulator
        self._numbers = itertools.count()
        # Each tensor is kept, so that no later one can have its address.
        self._written: dict[tuple[Any, ...], tuple[Tensor, str]] = {}

    def program(self, program: Program) -> dict[str, Any]:
        return {
            "inputs": program.inputs,
            "steps": [self._engine(s) if isinstance(s, Engine) else self._call(s) for s in program.steps],
            "outputs": values.encode(list(program.outputs)),
            "constants": {
                name: self._tensor(item) if isinstance(item, Tensor) else {"program": self.program(item)}
                for name, item in program.constants.items()
            },
        }

    def _call(self, call: TorchCall) -> dict[str, Any]:
        return {
            "result": call.result,
            **values.encode(call.operator),
            "args": values.encode(list(call.args)),
            "kwargs": {name: values.encode(item) for name, item in call.kwargs.items()},
        }

    def _engine(self, engine: Engine) -> dict[str, Any]:
        return {
            "engine": engine.name,
            "plan": self._archive.add(f"plans/{engine.name}.plan", engine.plan),
            "inputs": [_spec(spec) for spec in engine.inputs],
            "outputs": [_spec(spec) for spec in engine.outputs],
            "toolchain": dataclasses.asdict(engine._toolchain),
            "runtime_settings": {name: values.encode(v) for name, v in engine._runtime_settings.items()},
            "network": self._network(engine) if self._simulator else None,
        }

    def _network(self, engine: Engine) -> str:
        description, weights = engine._kept_network().to_state()
        content = {
            "network": description,
            "weights": {key: self._tensor(weight) for key, weight in weights.items()},
            "checkpoints": [[*checkpoint, name] for checkpoint, name in engine._checkpoints.items()],
        }
        return self._archive.add_json(f"networks/{engine.name}.json", content)

    def _tensor(self, tensor: Tensor) -> dict[str, Any]:
        if tensor.layout != torch.strided or tensor.is_quantized:
            raise TrtQuantError(
                f"PyTorch would need a sparse or quantized constant of shape {list(tensor.shape)}",
                remedy="Make it a plain dense tensor in the model.",
            )
        identity = (tensor.data_ptr(), tensor.device, tensor.dtype, tensor.shape, tensor.stride())
        identity += (tensor.is_conj(), tensor.is_neg())  # type: ignore[assignment]
        if identity not in self._written:
            dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
            content = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy().data
            self._written[identity] = tensor, self._archive.add(f"tensors/{next(self._numbers)}", content)
        return {
            "part": self._written[identity][1],
            "dtype": values.torch_name(tensor.dtype),
            "shape": list(tensor.shape),
        }
