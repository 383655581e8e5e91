"""Writes an `Artifact` to a file."""

from __future__ import annotations

import itertools
import json
import os
import zipfile
from typing import Any

import torch
from torch import Tensor

from trt_quant.common import installed
from trt_quant.common.files import FilePath, replacing
from trt_quant.common.quiet import warn
from trt_quant.common.tensors import as_bytes
from trt_quant.errors import TrtQuantError
from trt_quant.runtime.artifact import IMAGES, MAIN, SIMULATOR_ONLY, Artifact
from trt_quant.runtime.engine import Engine
from trt_quant.runtime.program import Block, TorchCall
from trt_quant.saving import structures, values
from trt_quant.saving.archive import ArchiveWriter
from trt_quant.saving.manifest import LANGUAGE_MODEL
from trt_quant.signature.signature import FixedValue, Signature, TensorSpec


def save(artifact: Artifact, path: FilePath, simulator: bool) -> None:
    """Write the file atomically. `simulator` keeps the networks too."""
    version = _oldest_format(artifact)
    attachments = {
        name: content
        for name, content in artifact.attachments.items()
        if simulator or not name.startswith(SIMULATOR_ONLY)
    }
    if artifact.quantization is not None:
        is_lost = simulator and not artifact.quantization.is_intact
        attachments |= artifact.quantization.attachments(with_tensors=simulator and not is_lost)
        if is_lost:
            warn(
                "the model's packed weights or scales were overwritten after it was compiled. The engine is "
                "saved whole, but verify will need the quantized model, and not the float one."
            )
    if artifact.language_model is not None:
        attachments = {LANGUAGE_MODEL: json.dumps(vars(artifact.language_model)).encode(), **attachments}
    size = artifact.report.plan_bytes + simulator * artifact.report.weight_bytes
    with replacing(path, size=size) as stream, zipfile.ZipFile(stream, "w") as zipped:
        archive = ArchiveWriter(zipped)
        try:
            blocks = _BlockWriter(archive, simulator)
            programs = {
                name: {"signature": _signature(program.signature), "program": blocks.block(program.body)}
                for name, program in artifact.programs.items()
            }
            manifest = {
                "libraries": artifact.libraries or installed.library_versions(),
                "report": artifact.report.to_dict(),
                **programs.pop(MAIN),
                **({"programs": programs} if version > 1 else {}),
                "attachments": {
                    name: archive.add(f"attachments/{index}", content)
                    for index, (name, content) in enumerate(attachments.items())
                },
            }
            archive.add_manifest(version, manifest)
        except TrtQuantError as error:
            error.where = error.where or os.fspath(path)
            raise


def _oldest_format(artifact: Artifact) -> int:
    """Return the oldest format whose readers run the model correctly, so that earlier releases open it."""
    if IMAGES in artifact.attachments:
        return 5  # Earlier readers know one program for the images, and none of the step's inputs for them.
    if artifact.main.signature.profiles:
        return 4  # Earlier readers would run every call in the first profile.
    model = artifact.language_model
    if model is None or not model.has_fixed_cache:
        return 2 if len(artifact.programs) > 1 else 1
    arguments = artifact.main.signature.specs_as_arguments()
    if "cache_states" in arguments or model.rotary_switch:
        return 5  # Earlier readers would let padding into the states, and never switch the rotary embedding.
    # Readers of format 2 take every cache to hold each token at its position, which a ring does not.
    slots = {keys.max_shape[2] for keys in arguments["cache_keys"]}
    return 2 if model.max_length is None or slots == {model.max_length} else 3


def _signature(signature: Signature) -> dict[str, Any]:
    return {
        "positional": signature.positional,
        "arguments": {name: structures.encode(item) for name, item in signature.arguments.items()},
        "inputs": [_spec(spec) for spec in signature.inputs],
        "output_structure": structures.encode(signature.output_structure),
        "rows_mix_at": signature.rows_mix_at,
        "rows_proven": True,
        "table_rows": dict(signature.table_rows),
        "profiles": [{name: vars(shapes) for name, shapes in one.items()} for one in signature.profiles],
    }


def _spec(spec: TensorSpec | FixedValue) -> dict[str, Any]:
    if isinstance(spec, FixedValue):
        return {"name": spec.name, "fixed": values.encode(spec.value)}
    return {**vars(spec), "dtype": values.torch_name(spec.dtype)}


class _BlockWriter:
    def __init__(self, archive: ArchiveWriter, simulator: bool) -> None:
        self._archive = archive
        self._simulator = simulator
        self._numbers = itertools.count()
        # Each tensor is kept, so that no later one can have its address.
        self._written: dict[tuple[Any, ...], tuple[Tensor, str]] = {}

    def block(self, block: Block) -> dict[str, Any]:
        return {
            "inputs": block.inputs,
            "steps": [self._engine(s) if isinstance(s, Engine) else self._call(s) for s in block.steps],
            "outputs": values.encode(list(block.outputs)),
            "constants": {
                name: self._tensor(item) if isinstance(item, Tensor) else {"program": self.block(item)}
                for name, item in block.constants.items()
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
            "plan": self._archive.add(f"plans/{engine.name}.plan", engine.plan_view()),
            "inputs": [_spec(spec) for spec in engine.inputs],
            "outputs": [_spec(spec) for spec in engine.outputs],
            "toolchain": {
                name: getattr(engine.toolchain, name) for name in ("rtx", "version", "architectures")
            },
            "runtime_settings": {name: values.encode(v) for name, v in engine.runtime_settings.items()},
            "network": self._network(engine) if self._simulator else None,
            "aliases": dict(engine.aliases),
            "decoding_inputs": engine.decoding_inputs and [_spec(spec) for spec in engine.decoding_inputs],
            "profiles": [[_spec(spec) for spec in one] for one in engine.profiles],
        }

    def _network(self, engine: Engine) -> str:
        description, weights = engine.kept_network().to_state()
        content = {
            "network": description,
            "weights": {key: self._tensor(weight) for key, weight in weights.items()},
            "checkpoints": [[*probe, name] for probe, name in engine.probes.items()],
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
            content = as_bytes(tensor).numpy().data
            self._written[identity] = tensor, self._archive.add(f"tensors/{next(self._numbers)}", content)
        return {
            "part": self._written[identity][1],
            "dtype": values.torch_name(tensor.dtype),
            "shape": list(tensor.shape),
        }
