"""Reads a saved file's manifest into plain data, without importing torch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trt_quant.errors import TrtQuantError
from trt_quant.report import Report
from trt_quant.saving.archive import ArchiveReader
from trt_quant.signature.shapes import ShapeRange
from trt_quant.targets.toolchain import Toolchain

LANGUAGE_MODEL = "language_model.json"
"""The attachment that stores `Artifact.language_model`."""
UNPROVEN_ROWS = "an unknown place"
"""`rows_mix_at` for a file whose compiler only looked for known ways to mix rows, and found none."""


@dataclass(frozen=True)
class TensorEntry(ShapeRange):
    """A `TensorSpec` whose type is a name, such as "float16"."""

    name: str
    dtype: str
    symbols: tuple[str | None, ...]

    @classmethod
    def decode(cls, data: Mapping[str, Any]) -> TensorEntry:
        low, opt, high = (tuple(map(int, data[f"{which}_shape"])) for which in ("min", "opt", "max"))
        symbols = tuple(None if symbol is None else str(symbol) for symbol in data["symbols"])
        if not len(low) == len(opt) == len(high) == len(symbols):
            raise ValueError(f"the shapes of {data['name']} differ in rank")
        return cls(low, opt, high, str(data["name"]), str(data["dtype"]), symbols)


@dataclass(frozen=True)
class EngineEntry:
    """An engine as the manifest lists it. `plan` and `network` are names of parts of the archive."""

    name: str
    plan: str
    inputs: tuple[TensorEntry, ...]
    outputs: tuple[TensorEntry, ...]
    toolchain: Toolchain
    network: str | None

    @classmethod
    def decode(cls, data: Mapping[str, Any]) -> EngineEntry:
        inputs, outputs = (tuple(map(TensorEntry.decode, data[side])) for side in ("inputs", "outputs"))
        built_with = data["toolchain"]
        major, minor = map(int, built_with["version"])
        toolchain = Toolchain(
            bool(built_with["rtx"]), (major, minor), tuple(map(int, built_with["architectures"]))
        )
        return cls(str(data["engine"]), data["plan"], inputs, outputs, toolchain, data["network"])


@dataclass(frozen=True)
class Manifest:
    """The part of ``manifest.json`` that describes the model.

    Attributes:
        inputs: The model's tensor inputs.
        outputs: The model's computed results by name, with None for those that PyTorch computes.
        torch_operators: The operator of each call that PyTorch runs.
        max_length: A language model's, if the file states it.
        has_profiles: Whether a call must fit one of several optimization profiles.
    """

    version: int
    libraries: dict[str, str]
    report: Report
    inputs: list[TensorEntry]
    outputs: dict[str, TensorEntry | None]
    engines: list[EngineEntry]
    torch_operators: list[str]
    rows_mix_at: str | None
    attachments: list[str]
    max_length: int | None
    has_profiles: bool

    @property
    def is_language_model(self) -> bool:
        return LANGUAGE_MODEL in self.attachments

    @property
    def can_simulate(self) -> bool:
        return all(engine.network for engine in self.engines)

    def require_networks(self, where: str) -> None:
        if not self.can_simulate:
            cause = "it was saved without its network"
            raise TrtQuantError(cause, where=where, remedy="Compile it with --simulator.")

    @classmethod
    def read(cls, archive: ArchiveReader) -> Manifest:
        data = archive.manifest
        steps = [step for one in (data, *other_programs(data).values()) for step in one["program"]["steps"]]
        engines = [EngineEntry.decode(step) for step in steps if "engine" in step]
        inputs = [TensorEntry.decode(entry) for entry in data["signature"]["inputs"] if "dtype" in entry]
        known = {
            entry.name: entry
            for group in (inputs, *(e.outputs for e in reversed(engines)))
            for entry in group
        }
        results = [
            item["value"] for item in data["program"]["outputs"] if isinstance(item, dict) and "value" in item
        ]
        model = data["attachments"].get(LANGUAGE_MODEL)
        return cls(
            version=data["version"],
            libraries={str(name): str(version) for name, version in data["libraries"].items()},
            report=Report.from_dict(data["report"]),
            inputs=inputs,
            outputs={name: known.get(name) for name in results},
            engines=engines,
            torch_operators=[str(step["operator"]) for step in steps if "engine" not in step],
            rows_mix_at=_rows_mix_at(data["signature"]),
            attachments=list(data["attachments"]),
            max_length=archive.read_json(model).get("max_length") if model else None,
            has_profiles=bool(data["signature"].get("profiles")),
        )


def other_programs(data: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of the programs besides the main one, which format 2 has."""
    return dict(data["programs"]) if data["version"] > 1 else {}


def _rows_mix_at(signature: Mapping[str, Any]) -> str | None:
    return signature["rows_mix_at"] or (None if signature.get("rows_proven") is True else UNPROVEN_ROWS)
