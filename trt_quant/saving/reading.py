"""Reads a saved file into an `Artifact`."""

from __future__ import annotations

import dataclasses
import json
import math
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trt_quant.common.files import FilePath
from trt_quant.common.mapped import mark_mapped, spilled_copy
from trt_quant.runtime.artifact import MAIN, SIMULATOR_ONLY, Artifact, LanguageModel
from trt_quant.runtime.engine import RUNTIME_SETTINGS, Engine
from trt_quant.runtime.program import Block, Program, TorchCall
from trt_quant.saving import structures, values
from trt_quant.saving.archive import ALIGNMENT, ArchiveReader, open_archive
from trt_quant.saving.manifest import LANGUAGE_MODEL, EngineEntry, Manifest, TensorEntry, other_programs
from trt_quant.signature.probe import Probe
from trt_quant.signature.shapes import Range, ShapeRange
from trt_quant.signature.signature import FixedValue, Signature, TensorSpec
from trt_quant.simulator import Network


def read_artifact(path: FilePath) -> Artifact:
    """Read a saved file, checking every part against its checksum."""
    with open_archive(path) as archive, torch.inference_mode(False):
        manifest, data = Manifest.read(archive), archive.manifest
        blocks = _BlockReader(archive, os.fspath(path))
        programs = {MAIN: _program(data, blocks, manifest.rows_mix_at)}
        for name, entry in other_programs(data).items():
            programs.setdefault(name, _program(entry, blocks, entry["signature"]["rows_mix_at"]))
        attachments: dict[str, Any] = {
            name: archive.view(part) if name.startswith(SIMULATOR_ONLY) else archive.read(part)
            for name, part in data["attachments"].items()
        }
        return Artifact(
            programs,
            manifest.report,
            _language_model(attachments.pop(LANGUAGE_MODEL)) if manifest.is_language_model else None,
            attachments,
            manifest.libraries,
            os.fspath(path),
        )


def _program(data: Mapping[str, Any], blocks: _BlockReader, rows_mix_at: str | None) -> Program:
    body, signature = blocks.block(data["program"]), _signature(data["signature"], rows_mix_at)
    if (len(body.inputs), len(body.outputs)) != (
        len(signature.inputs),
        signature.output_structure.num_leaves,
    ):
        raise ValueError("its program does not fit its signature")
    return Program(signature, body)


def _language_model(content: bytes) -> LanguageModel:
    data = json.loads(content)
    return LanguageModel(
        int(data["vocabulary"]),
        bool(data["positions_skip_padding"]),
        dict(data["generation_config"]),
        bool(data.get("has_fixed_cache")),
        bool(data.get("has_windows")),
        None if data.get("image_token") is None else int(data["image_token"]),
        None if data.get("key_lengths") is None else bool(data["key_lengths"]),
        None if data.get("max_length") is None else int(data["max_length"]),
        image_length=None if data.get("image_length") is None else int(data["image_length"]),
        image_inputs=tuple(map(str, data.get("image_inputs", ()))),
        needs_images=bool(data.get("needs_images")),
        chats_by_tokenizer=bool(data.get("chats_by_tokenizer")),
        why_no_images=None if data.get("why_no_images") is None else str(data["why_no_images"]),
        counts_padding=bool(data.get("counts_padding")),
        rotary_switch=None if data.get("rotary_switch") is None else int(data["rotary_switch"]),
        refills_at_switch=bool(data.get("refills_at_switch")),
    )


def _signature(data: Mapping[str, Any], rows_mix_at: str | None) -> Signature:
    inputs = (
        FixedValue(entry["name"], values.decode(entry["fixed"]))
        if "fixed" in entry
        else _spec(TensorEntry.decode(entry))
        for entry in data["inputs"]
    )
    arguments = {name: structures.decode(item) for name, item in data["arguments"].items()}
    results = structures.decode(data["output_structure"])
    table_rows = {str(name): int(rows) for name, rows in dict(data.get("table_rows", {})).items()}
    signature = Signature(
        tuple(data["positional"]), arguments, tuple(inputs), results, rows_mix_at, table_rows
    )
    names = {spec.name for spec in signature.tensor_specs}
    profiles = tuple({name: _shapes(one[name]) for name in one} for one in data.get("profiles", ()))
    if not all(one.keys() == profiles[0].keys() <= names for one in profiles):
        raise ValueError("its profiles do not fit its inputs")
    return dataclasses.replace(signature, profiles=profiles)


def _shapes(data: Mapping[str, Any]) -> ShapeRange:
    bounds = (map(int, data[f"{which}_shape"]) for which in Range._fields)
    return ShapeRange.of(Range(*sizes) for sizes in zip(*bounds, strict=True))


def _spec(entry: TensorEntry) -> TensorSpec:
    return TensorSpec(**{**vars(entry), "dtype": values.torch_constant(entry.dtype, torch.dtype)})


def _aliases(data: Mapping[str, Any], entry: EngineEntry) -> dict[str, str]:
    inputs, outputs = ({tensor.name for tensor in side} for side in (entry.inputs, entry.outputs))
    if not (set(data.values()) <= inputs and data.keys() <= outputs):
        raise ValueError("an engine aliases a tensor that it does not have")
    return dict(data)


class _BlockReader:
    def __init__(self, archive: ArchiveReader, file_name: str) -> None:
        self._archive = archive
        self._file_name = file_name
        self._contents: dict[str, Tensor] = {}

    def block(self, data: Mapping[str, Any]) -> Block:
        steps = (self._engine(step) if "engine" in step else self._call(step) for step in data["steps"])
        constants = {
            name: self.block(item["program"]) if "program" in item else self._constant(item)
            for name, item in data["constants"].items()
        }
        return Block(tuple(data["inputs"]), tuple(steps), tuple(values.decode(data["outputs"])), constants)

    def _call(self, data: Mapping[str, Any]) -> TorchCall:
        kwargs = {name: values.decode(item) for name, item in data["kwargs"].items()}
        operator = values.find(data["operator"])
        return TorchCall(data["result"], operator, tuple(values.decode(data["args"])), kwargs)

    def _engine(self, data: Mapping[str, Any]) -> Engine:
        entry = EngineEntry.decode(data)
        network, probes = None, {}
        # Checksums take most of the time, and the plan is about as large as the network's weights.
        with ThreadPoolExecutor(1) as beside:
            plan = beside.submit(self._archive.view, entry.plan)
            if entry.network is not None:
                kept = self._archive.read_json(entry.network)
                weights = {key: self._tensor(item) for key, item in kept["weights"].items()}
                network = Network.from_state(kept["network"], weights)
                probes = {Probe(*place): name for *place, name in kept["checkpoints"]}
        settings = data["runtime_settings"]
        return Engine(
            entry.name,
            plan.result(),
            tuple(map(_spec, entry.inputs)),
            tuple(map(_spec, entry.outputs)),
            entry.toolchain,
            {name: values.decode(settings[name]) for name in RUNTIME_SETTINGS if name in settings},
            network,
            probes,
            self._file_name,
            None if entry.toolchain.rtx else self._archive.manifest["libraries"].get("tensorrt"),
            _aliases(data.get("aliases", {}), entry),
            tuple(_spec(TensorEntry.decode(one)) for one in data.get("decoding_inputs") or ()) or None,
            tuple(tuple(_spec(TensorEntry.decode(spec)) for spec in one) for one in data.get("profiles", ())),
            self._archive.mapping,
        )

    def _constant(self, data: Mapping[str, Any]) -> Tensor:
        """PyTorch reads it in every call, with no check that the file is unchanged, so it is not mapped."""
        return spilled_copy(self._tensor(data)) if self._archive.mapping else self._tensor(data)

    def _tensor(self, data: Mapping[str, Any]) -> Tensor:
        part, dtype, shape = data["part"], values.torch_constant(data["dtype"], torch.dtype), data["shape"]
        size = self._archive.size(part)
        if math.prod(map(int, shape)) * dtype.itemsize != size:
            raise ValueError(f"{part} does not fit its shape")
        if part not in self._contents:
            self._contents[part] = self._bytes(part)
        return self._contents[part].view(dtype).view(shape)

    def _bytes(self, part: str) -> Tensor:
        content = torch.from_numpy(np.asarray(self._archive.view(part)))
        if self._archive.mapping is None:
            return content
        # Earlier releases did not align the parts.
        return spilled_copy(content) if content.data_ptr() % ALIGNMENT else mark_mapped(content)
