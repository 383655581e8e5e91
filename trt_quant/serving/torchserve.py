"""Writes a TorchServe model archive, and reads the ``handler`` section of its config.

Not with torch-model-archiver, which copies the model twice and deletes whatever has the model's name in
the temporary folder. An archive is a ZIP file with a small manifest.
"""

from __future__ import annotations

import dataclasses
import json
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trt_quant.common.files import as_path, replacing
from trt_quant.common.installed import require_packages
from trt_quant.common.text import command_line
from trt_quant.errors import TrtQuantError
from trt_quant.saving.archive import open_archive
from trt_quant.saving.manifest import Manifest
from trt_quant.serving.batching import Batching, batching_of
from trt_quant.serving.packaging import Package, PackageOptions, make_folder
from trt_quant.signature.shapes import DEFAULT_BATCH, Shapes, parse_dtype
from trt_quant.targets.toolchain import parse_targets

CONFIG_FILE = "model-config.yaml"
RECIPES = {
    "int8-weight-only": ("int8", False),
    "int8-dynamic": ("int8", True),
    "fp8-weight-only": ("fp8", False),
    "int4-weight-only": ("int4/32", False),
}
"""The values of the `torchao` setting: the weights' format, and whether inputs are quantized per token."""
RESPONSE_LIMIT = 6_553_500
"""TorchServe's default ``max_response_size``. It restarts a worker whose answer is longer."""

_FOR_COMPILING = ("target", "batch", "length", "image_size", "inputs", "dtype")
_TYPES: dict[str, Any] = {
    **dict.fromkeys(("engine", "checkpoint", "torchao", "dtype"), str | None),
    **dict.fromkeys(("batch", "length", "image_size"), str | int | None),
    "simulate": bool,
    "check_plan": bool,
    "max_response_bytes": int,
    "target": str | int | list | None,
    "inputs": list | None,
}

_ENGINE, _CHECKPOINT = "model.trtq", "checkpoint"
_HANDLER = '''"""The entry point for TorchServe. The environment needs trt-quant."""

from trt_quant.serving.handler import Handler

handle = Handler()
'''
# TorchServe's two minutes are too few to compile a model, or to load a large one.
_STARTUP_SECONDS = 1800


@dataclass(frozen=True)
class HandlerSettings:
    """The handler's settings. Most mirror the flags of ``trt-quant package``.

    `engine` and `checkpoint` are paths within the archive, or absolute paths.
    """

    engine: str | None = None
    checkpoint: str | None = None
    torchao: str | None = None
    simulate: bool = False
    check_plan: bool = True
    max_response_bytes: int = RESPONSE_LIMIT
    target: Any = None
    batch: str | int | None = None
    length: str | int | None = None
    image_size: str | int | None = None
    inputs: list[str] | None = None
    dtype: str | None = None

    @classmethod
    def read(cls, config: Mapping[str, Any] | None) -> HandlerSettings:
        section = (config or {}).get("handler")
        try:
            if not isinstance(section, Mapping):
                raise TrtQuantError("it has no section `handler`", remedy="Make it with `trt-quant package`.")
            for name, value in section.items():
                if name not in _TYPES:
                    raise TrtQuantError(
                        f"{name!r} is no setting", remedy=f"Choose among {', '.join(_TYPES)}."
                    )
                if not isinstance(value, _TYPES[name]):
                    raise TrtQuantError(
                        f"{name} can't be {value!r:.60}", remedy="See the table in docs/deploying.md."
                    )
            return cls(**section).checked()
        except TrtQuantError as error:
            error.where = CONFIG_FILE + (f", {error.where}" if error.where else "")
            raise

    def checked(self) -> HandlerSettings:
        if (self.engine is None) == (self.checkpoint is None):
            raise TrtQuantError("it needs either `engine` or `checkpoint`", remedy="Give one of the two.")
        if self.engine and (idle := [name for name in self.given() if name in (*_FOR_COMPILING, "torchao")]):
            raise TrtQuantError(
                f"{idle[0]} does not apply to a saved engine",
                remedy="Leave it out, or give a checkpoint and a torchao recipe to compile at start-up.",
            )
        if self.torchao not in (None, *RECIPES):
            raise TrtQuantError(
                f"{self.torchao!r} is no torchao recipe", remedy=f"Choose among {', '.join(RECIPES)}."
            )
        self.shapes()
        parse_targets(self.target)
        return dataclasses.replace(self, dtype=self.dtype and parse_dtype(self.dtype))

    def shapes(self) -> Shapes:
        return Shapes.parse(self.batch, self.length, self.image_size, list(map(str, self.inputs or ())))

    def given(self) -> dict[str, Any]:
        """Return the settings that differ from their defaults."""
        defaults = vars(HandlerSettings())
        return {name: value for name, value in vars(self).items() if value != defaults[name]}


def package(source: str, output: str, options: PackageOptions, settings: HandlerSettings) -> Package:
    require_packages("yaml", task="packaging for TorchServe", extra="torchserve")
    import yaml

    if settings.torchao is None:
        settings = dataclasses.replace(settings, engine=_ENGINE).checked()
        files = {_ENGINE: as_path(source)}
        largest, reason = _check_engine(source, settings)
    else:
        settings = dataclasses.replace(settings, checkpoint=_CHECKPOINT).checked()
        files = _checkpoint_files(source)
        largest = _planned_batch(settings)
        reason = None if largest > 1 else "the first dimension is not a range from 1"
    max_batch = options.batch_within(1 if reason else largest)
    config = {
        "batchSize": max_batch,
        "maxBatchDelay": options.max_delay_ms,
        "startupTimeout": _STARTUP_SECONDS,
        "handler": {**settings.given(), "simulate": settings.simulate},
    }
    archive = make_folder(output) / f"{options.name}.mar"
    _write(archive, options.name, files, yaml.safe_dump(config, sort_keys=False))
    command = ["torchserve", "--start", "--ncs", f"--model-store={archive.parent}", "--models", archive.name]
    return Package(options.name, [str(archive)], max_batch, reason, command_line(*command))


def _check_engine(file: str, settings: HandlerSettings) -> Batching:
    if as_path(file).is_dir():
        raise TrtQuantError(
            "this is a folder", where=file, remedy="Run `trt-quant compile` on it first, or pass --torchao."
        )
    with open_archive(file) as archive:
        manifest = Manifest.read(archive)
        if settings.simulate:
            manifest.require_networks(file)
        archive.check()
        # The handler fills in a language model's other inputs.
        inputs = manifest.inputs[:2] if manifest.is_language_model else manifest.inputs
        return batching_of(inputs, manifest.outputs, manifest.rows_mix_at, manifest.has_profiles)


def _checkpoint_files(source: str) -> dict[str, Path]:
    """Return the checkpoint's files by their paths in the archive. With them, a server needs no network."""
    from trt_quant.checkpoints.folder import STATE_FILE, file_in, resolve_folder

    folder = resolve_folder(source)
    suffixes = ".json", ".safetensors", STATE_FILE
    names = sorted(path.name for path in folder.iterdir() if path.name.endswith(suffixes))
    if not any(name.endswith(".safetensors") for name in names):
        raise TrtQuantError(
            "it has no safetensors file", where=source, remedy="Save it with save_pretrained()."
        )
    return {f"{_CHECKPOINT}/{name}": file_in(folder, name) for name in names}


def _planned_batch(settings: HandlerSettings) -> int:
    shapes = settings.shapes()
    firsts = [size for shape in shapes.inputs for size in shape.dimensions[:1]]
    batch = firsts[0] if firsts else shapes.batch or DEFAULT_BATCH
    return batch.max if batch.min == 1 else 1


def _write(path: Path, name: str, files: Mapping[str, Path], config: str) -> None:
    model = {"modelName": name, "modelVersion": "1.0", "handler": "handler.py", "configFile": CONFIG_FILE}
    with replacing(path) as stream, zipfile.ZipFile(stream, "w", strict_timestamps=False) as archive:
        archive.writestr("MAR-INF/MANIFEST.json", json.dumps({"runtime": "python", "model": model}, indent=2))
        archive.writestr("handler.py", _HANDLER)
        archive.writestr(CONFIG_FILE, config)
        for inner, file in files.items():
            archive.write(file, inner)
