"""`trt_quant.load`."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from trt_quant.runtime.checkpoint import Checkpoint
from trt_quant.runtime.compiled import CompiledModule
from trt_quant.runtime.engine import RUNTIME_SETTINGS, Engine
from trt_quant.runtime.program import Program, TorchCall
from trt_quant.runtime.signature import FixedValue, Signature, TensorSpec
from trt_quant.saving import operators, structures, values
from trt_quant.saving.archive import ArchiveReader, open_archive
from trt_quant.saving.atomic import FilePath
from trt_quant.saving.manifest import EngineEntry, Manifest, TensorEntry
from trt_quant.simulator import Network


def load(path: FilePath) -> CompiledModule:
    """Load what `CompiledModule.save` wrote, checking every part against its checksum.

    It runs no pickle and needs no GPU. TensorRT is imported only when a plan is first run.
    """
    with open_archive(path) as archive, torch.inference_mode(False):
        manifest, data = Manifest.read(archive), archive.manifest
        program = _ProgramReader(archive, os.fspath(path)).program(data["program"])
        signature = _signature(data["signature"])
        if (len(program.inputs), len(program.outputs)) != (
            len(signature.inputs),
            signature.output_structure.num_leaves,
        ):
            raise ValueError("its program does not fit its signature")
        compiled = CompiledModule(program, signature, manifest.report)
        compiled._libraries = manifest.libraries
        compiled._attachments = {name: archive.read(part) for name, part in data["attachments"].items()}
    return compiled


def _signature(data: Mapping[str, Any]) -> Signature:
    inputs = (
        FixedValue(entry["name"], values.decode(entry["fixed"]))
        if "fixed" in entry
        else _spec(TensorEntry.decode(entry))
        for entry in data["inputs"]
    )
    arguments = {name: structures.decode(item) for name, item in data["arguments"].items()}
    results = structures.decode(data["output_structure"])
    return Signature(tuple(data["positional"]), arguments, tuple(inputs), results, data["rows_mix_at"])


def _spec(entry: TensorEntry) -> TensorSpec:
    return TensorSpec(**{**vars(entry), "dtype": values.torch_constant(entry.dtype, torch.dtype)})


class _ProgramReader:
    def __init__(self, archive: ArchiveReader, file_name: str) -> None:
        self._archive = archive
        self._file_name = file_name
        self._contents: dict[str, Tensor] = {}

    def program(self, data: Mapping[str, Any]) -> Program:
        steps = (self._engine(step) if "engine" in step else self._call(step) for step in data["steps"])
        constants = {
            name: self.program(item["program"]) if "program" in item else self._tensor(item)
            for name, item in data["constants"].items()
        }
        return Program(tuple(data["inputs"]), tuple(steps), tuple(values.decode(data["outputs"])), constants)

    def _call(self, data: Mapping[str, Any]) -> TorchCall:
        kwargs = {name: values.decode(item) for name, item in data["kwargs"].items()}
        operator = operators.find(data["operator"])
        return TorchCall(data["result"], operator, tuple(values.decode(data["args"])), kwargs)

    def _engine(self, data: Mapping[str, Any]) -> Engine:
        entry = EngineEntry.decode(data)
        network, checkpoints = None, {}
        # Checksums take most of the time, and the plan is about as large as the network's weights.
        with ThreadPoolExecutor(1) as beside:
            plan = beside.submit(self._archive.read, entry.plan)
            if entry.network is not None:
                kept = self._archive.read_json(entry.network)
                weights = {key: self._tensor(item) for key, item in kept["weights"].items()}
                network = Network.from_state(kept["network"], weights)
                checkpoints = {Checkpoint(*place): name for *place, name in kept["checkpoints"]}
        settings = data["runtime_settings"]
        return Engine(
            entry.name,
            plan.result(),
            tuple(map(_spec, entry.inputs)),
            tuple(map(_spec, entry.outputs)),
            entry.toolchain,
            {name: values.decode(settings[name]) for name in RUNTIME_SETTINGS if name in settings},
            network,
            checkpoints,
            self._file_name,
        )

    def _tensor(self, data: Mapping[str, Any]) -> Tensor:
        part, dtype, shape = data["part"], values.torch_constant(data["dtype"], torch.dtype), data["shape"]
        size = self._archive.size(part)
        if math.prod(map(int, shape)) * dtype.itemsize != size:
            raise ValueError(f"{part} does not fit its shape")
        if part not in self._contents:
            self._contents[part] = torch.empty(size, dtype=torch.uint8, device="cpu")
            unfilled = self._contents[part].numpy().data
            for chunk in self._archive.chunks(part):
                unfilled[: len(chunk)] = chunk
                unfilled = unfilled[len(chunk) :]
        return self._contents[part].view(dtype).view(shape)
