"""Reads a LoRA adapter as PEFT, diffusers or Kohya's scripts save it."""

from __future__ import annotations

import itertools
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trt_quant.checkpoints.config import Settings, parse_object
from trt_quant.checkpoints.folder import ADAPTER_CONFIG, download, is_hub_name
from trt_quant.checkpoints.lora_config import TRAINING_STATE, unplain_settings
from trt_quant.checkpoints.lora_names import Adapter, renamed_by_diffusers
from trt_quant.checkpoints.shards import FLOAT_TYPES, Shards
from trt_quant.common.quiet import warn
from trt_quant.common.text import abridged
from trt_quant.errors import TrtQuantError

_FILES = ("adapter_model.safetensors", "pytorch_lora_weights.safetensors")
_KEY = re.compile(r"(?P<layer>.+?)(?:[._]lora[._](?P<half>A|B|down|up)(?:\.\w+)?\.weight|\.alpha)")
_HALVES = {"A": "down", "down": "down", "B": "up", "up": "up", None: "alpha"}
_PREFIXES = (
    "",
    "base_model.model.",
    "transformer.",
    "unet.",
    "diffusion_model.",
    "lora_unet_",
    "lora_transformer_",
)
_TEXT_ENCODER = re.compile(r"text_encoder(_\d)?\.|lora_te\d?_")
_BUILD_IN = "Apply it with its library, and compile the result without lora_rank."


def read_adapter(
    source: str | os.PathLike[str],
    layers: Mapping[str, str | None],
    scale: float,
    diffusers_config: Any = None,
) -> Adapter:
    """Return ``down`` and the scaled ``up`` for each layer that the adapter changes, by its path.

    `layers` gives the path for each name that a layer may have, or None if the engine lacks that module.
    `diffusers_config` is that of a model of diffusers, whose adapters may have its original code's names.
    """
    file, aliases = _find_file(source), _aliases_of(layers)
    with Shards(file.parent, file) as shards:
        parts, skipped, strays = _group_by_layer(shards, aliases)
        keys = [*(key for roles in parts.values() for key in roles.values()), *strays, *skipped, ""]
        config = _config_of(file, shards, keys[0])
        # Until they are renamed, strays go by their own names.
        for key in strays if diffusers_config is not None else ():
            if match := _KEY.fullmatch(key):
                _add_key(shards, parts[match["layer"]], key)
        _check_plain(shards, config, parts, strays)
        adapter = {path: _read_layer(shards, keys, path, config, scale) for path, keys in parts.items()}
        if strays:
            renamed = diffusers_config and _renamed(adapter, parts, aliases, diffusers_config, file)
            if not renamed:
                remedy = "If it is a linear layer of this model, name it in lora_modules when compiling."
                raise shards.error(
                    strays[0], "is for a layer that has no room for an adapter in the engine", remedy
                )
            adapter = renamed
        if not adapter:
            raise TrtQuantError(
                "it has no LoRA weights for this model", where=str(file), remedy="Check the file."
            )
    first = next(iter(parts.values()))
    if first["down"].startswith("base_model.") and "alpha" not in first and not config:
        warn(f"{file}: PEFT keeps the scale in {ADAPTER_CONFIG}, which is not beside it. 1 is assumed.")
    if encoders := [key for key in skipped if _TEXT_ENCODER.match(key)]:
        warn(f"{file}: {abridged(encoders)} adapt a text encoder, which is no part of this engine.")
    if unused := [key for key in skipped if not _TEXT_ENCODER.match(key)]:
        warn(
            f"{file}: {abridged(unused)} are skipped: they adapt a part of the model that this engine lacks."
        )
    return adapter


def _find_file(source: str | os.PathLike[str]) -> Path:
    remedy = "Pass a folder that PEFT saved, a .safetensors file, or a Hub name."
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise TrtQuantError(f"the adapter is {source!r:.80}", remedy=remedy)
    path = Path(os.path.expanduser(source))
    if not os.path.exists(path) and is_hub_name(source) and path.suffix != ".safetensors":
        path = download(os.fspath(source), None, [ADAPTER_CONFIG, *_FILES], [])
    found = (
        [path] if os.path.isfile(path) else [path / name for name in _FILES if os.path.isfile(path / name)]
    )
    if not found:
        cause = f"it has no {' or '.join(_FILES)}" if os.path.isdir(path) else "no such file or folder"
        raise TrtQuantError(cause, where=os.fspath(source), remedy=remedy)
    return found[0]


def _aliases_of(layers: Mapping[str, str | None]) -> dict[str, str | None]:
    # Kohya's scripts write each dot as an underscore, and older diffusers put adapters in the processors.
    aliases = {name.replace(".", "_"): path for name, path in layers.items()} | dict(layers)
    return aliases | {
        re.sub(r"(to_\w+)(\.0)?$", r"processor.\1", name): path
        for name, path in layers.items()
        if ".to_" in name
    }


def _locate(key: str, aliases: Mapping[str, str | None]) -> tuple[str, str] | None:
    """Return the path of the key's layer in the engine, and the key's role."""
    if match := _KEY.fullmatch(key):
        for prefix in _PREFIXES:
            if (path := aliases.get(match["layer"].removeprefix(prefix))) is not None:
                return path, _HALVES[match["half"]]
    return None


def _group_by_layer(
    shards: Shards, aliases: Mapping[str, str | None]
) -> tuple[dict[str, dict[str, str]], list[str], list[str]]:
    """Return each layer's keys by their roles, the keys for parts that the engine lacks, and the others."""
    absent = {name for name, path in aliases.items() if path is None}
    parts: dict[str, dict[str, str]] = defaultdict(dict)
    skipped: list[str] = []
    strays: list[str] = []
    for key in shards.entries:
        if any(state in key for state in TRAINING_STATE):
            continue
        if place := _locate(key, aliases):
            _add_key(shards, parts[place[0]], key)
        else:
            is_absent = _TEXT_ENCODER.match(key) or not absent.isdisjoint(_owners_of(key))
            (skipped if is_absent else strays).append(key)
    return parts, skipped, strays


def _add_key(shards: Shards, keys: dict[str, str], key: str) -> None:
    role = _HALVES[_KEY.fullmatch(key)["half"]]  # type: ignore[index]
    if keys.setdefault(role, key) != key:
        raise shards.error(key, f"appears twice, also as {keys[role]}")


def _renamed(
    adapter: Adapter,
    parts: dict[str, dict[str, str]],
    aliases: Mapping[str, str | None],
    config: Any,
    file: Path,
) -> Adapter | None:
    tensors: dict[str, Tensor] = {}
    for name, (down, up) in adapter.items():
        # `up` has the scale already.
        roles = {"down": down, "up": up, "alpha": torch.tensor(float(len(down)))}
        tensors |= {key: roles[role] for role, key in parts[name].items()}
    ups = [up for _, up in adapter.values()]
    return renamed_by_diffusers(tensors, ups, config, lambda key: _locate(key, aliases), str(file))


def _owners_of(key: str) -> Iterator[str]:
    """Yield the names of the modules that a key may lie within."""
    name = match["layer"] if (match := _KEY.fullmatch(key)) else key
    for prefix in filter(name.startswith, _PREFIXES):
        yield from itertools.accumulate(name.removeprefix(prefix).split("."), "{}.{}".format)


def _check_plain(
    shards: Shards, config: Settings, parts: dict[str, dict[str, str]], strays: list[str]
) -> None:
    others = [key for key in strays if not _KEY.fullmatch(key)]
    for key, cause in unplain_settings(config.values):
        evidence = f": {others[0]} is no weight of a plain LoRA" if others else ""
        raise config.error(key, cause + evidence, _BUILD_IN)
    for key in others:
        raise shards.error(key, "is no weight of a plain LoRA, and only those can be swapped", _BUILD_IN)
    for keys in parts.values():
        if missing := {"down", "up"} - keys.keys():
            raise shards.error(next(iter(keys.values())), f"is stored without its {min(missing)} projection")


def _config_of(file: Path, shards: Shards, first_key: str) -> Settings:
    """Return PEFT's config, from its file or from the header where diffusers puts it. It may be empty."""
    if file.name == _FILES[0] or (
        first_key.startswith("base_model.") and (file.parent / ADAPTER_CONFIG).exists()
    ):
        config = Settings.read(file.parent, ADAPTER_CONFIG)
    else:
        values = parse_object(shards.metadata[file].get("lora_adapter_metadata", "{}"), file)
        component = first_key.partition(".")[0] + "."
        own = {key.removeprefix(component): value for key, value in values.items()}
        config = Settings(file, {key: value for key, value in own.items() if "." not in key})
    return config


def _read_layer(
    shards: Shards, keys: dict[str, str], path: str, config: Settings, scale: float
) -> tuple[Tensor, Tensor]:
    for role, key in keys.items():
        entry = shards.entries[key]
        if role != "alpha" and (entry.dtype not in FLOAT_TYPES or len(entry.shape) != 2 or 0 in entry.shape):
            raise shards.error(
                key, f"is {entry.dtype} {list(entry.shape)}, and no matrix of floats", _BUILD_IN
            )
        if role == "alpha" and math.prod(entry.shape) != 1:
            raise shards.error(key, "is no single number")
    down, up = (shards.take(keys[role]).float() for role in ("down", "up"))
    if (rank := len(down)) != up.shape[1]:
        raise shards.error(keys["up"], f"has rank {up.shape[1]}, but its down projection has {rank}")
    # A pattern may name the layer as it was called in training.
    names = path, keys["down"].rpartition(".lora")[0].removeprefix("base_model.model.")
    alpha = float(shards.take(keys["alpha"])) if "alpha" in keys else _alpha(config, names, rank)
    return down, up * (scale * alpha / (math.sqrt(rank) if config.get("use_rslora", bool, False) else rank))


def _alpha(config: Settings, names: tuple[str, str], rank: int) -> float:
    if not config:
        return rank
    patterns = config.child("alpha_pattern")
    matching = (
        key
        for key, name in itertools.product(patterns.values, names)
        if config.matches("alpha_pattern", rf"(.*\.)?({key})$", name)
    )
    owner, key = next(((patterns, key) for key in matching), (config, "lora_alpha"))
    if type(alpha := owner.values.get(key)) not in (int, float):
        raise owner.error(key, "is missing, or no number")
    return float(alpha)  # type: ignore[arg-type]
