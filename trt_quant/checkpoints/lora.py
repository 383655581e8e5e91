"""Reads a LoRA adapter as PEFT, diffusers or Kohya's scripts save it. It needs none of them."""

from __future__ import annotations

import math
import os
import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from torch import Tensor

from trt_quant.checkpoints.config import Settings, parse_object
from trt_quant.checkpoints.folder import ADAPTER_CONFIG, download, is_hub_name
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
_VARIANTS = (
    "use_dora",
    "lora_bias",
    "use_qalora",
    "alora_invocation_tokens",
    "layer_replication",
    "arrow_config",
)
# These take the adapter's first value out of the base model's weights.
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
_BUILD_IN = "Apply it with its library, and compile the result without lora_rank."


def read_adapter(
    source: str | os.PathLike[str], layers: Collection[str], scale: float
) -> dict[str, tuple[Tensor, Tensor]]:
    """Return ``down`` and the scaled ``up`` for each of these layers that the adapter changes."""
    file = _find_file(source)
    with Shards(file.parent, file) as shards:
        parts, skipped = _group_by_layer(shards, layers)
        if not parts:
            raise TrtQuantError(
                "it has no LoRA weights for this model", where=str(file), remedy="Check the file."
            )
        config = _config_of(file, shards, next(iter(parts.values()))["down"])
        adapter = {path: _read_layer(shards, keys, path, config, scale) for path, keys in parts.items()}
    first = next(iter(parts.values()))
    if first["down"].startswith("base_model.") and "alpha" not in first and not config:
        warn(f"{file}: PEFT keeps the scale in {ADAPTER_CONFIG}, which is not beside it. 1 is assumed.")
    if skipped:
        warn(f"{file}: {abridged(skipped)} adapt a text encoder, which is no part of this engine.")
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


def _group_by_layer(shards: Shards, layers: Collection[str]) -> tuple[dict[str, dict[str, str]], list[str]]:
    """Return each layer's keys by their roles, and the keys that are for a pipeline's text encoders."""
    # Kohya's scripts write each dot as an underscore, and older diffusers put adapters in the processors.
    aliases = {path.replace(".", "_"): path for path in layers} | {path: path for path in layers}
    aliases |= {re.sub(r"(to_\w+)(\.0)?$", r"processor.\1", path): path for path in layers if ".to_" in path}
    parts: dict[str, dict[str, str]] = defaultdict(dict)
    skipped = []
    for key in shards.entries:
        match = _KEY.fullmatch(key)
        names = (match["layer"].removeprefix(prefix) for prefix in _PREFIXES) if match else ()
        path = next((aliases[name] for name in names if name in aliases), None)
        if path is None and _TEXT_ENCODER.match(key):
            skipped.append(key)
        elif match is None:
            raise shards.error(key, "is no weight of a plain LoRA, and only those can be swapped", _BUILD_IN)
        elif path is None:
            remedy = "If it is a linear layer of this model, name it in lora_modules when compiling."
            raise shards.error(key, "is for a layer that has no room for an adapter in the engine", remedy)
        elif parts[path].setdefault(_HALVES[match["half"]], key) != key:
            raise shards.error(key, f"appears twice, also as {parts[path][_HALVES[match['half']]]}")
    for keys in parts.values():
        if missing := {"down", "up"} - keys.keys():
            raise shards.error(next(iter(keys.values())), f"is stored without its {min(missing)} projection")
    return parts, skipped


def _config_of(file: Path, shards: Shards, first_key: str) -> Settings:
    """Return PEFT's config, from its file or from the header where diffusers puts it. It may be empty."""
    if file.name == _FILES[0] or (
        first_key.startswith("base_model.") and (file.parent / ADAPTER_CONFIG).exists()
    ):
        config = Settings.read(file.parent, ADAPTER_CONFIG)
    else:
        values = parse_object(shards.metadata[file].get("lora_adapter_metadata", "{}"), file)
        component = first_key.partition(".")[0] + "."
        config = Settings(file, {key.removeprefix(component): value for key, value in values.items()})
    if (kind := config.get("peft_type", str, "LORA")).upper() != "LORA":
        raise config.error("peft_type", f"is {kind!r}, and only LoRA can be swapped", _BUILD_IN)
    for key in filter(config.values.get, _VARIANTS):
        raise config.error(key, "is set, and only plain LoRA can be swapped", _BUILD_IN)
    if str(start := config.values.get("init_lora_weights")).lower().startswith(_CHANGES_THE_BASE):
        raise config.error("init_lora_weights", f"is {start!r}, which changes the base model too", _BUILD_IN)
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
    alpha = float(shards.take(keys["alpha"])) if "alpha" in keys else _alpha(config, path, rank)
    return down, up * (scale * alpha / (math.sqrt(rank) if config.get("use_rslora", bool, False) else rank))


def _alpha(config: Settings, path: str, rank: int) -> float:
    if not config:
        return rank
    patterns = config.child("alpha_pattern")
    matching = (key for key in patterns.values if config.matches("alpha_pattern", rf"(.*\.)?({key})$", path))
    owner, key = next(((patterns, key) for key in matching), (config, "lora_alpha"))
    if type(alpha := owner.values.get(key)) not in (int, float):
        raise owner.error(key, "is missing, or no number")
    return float(alpha)  # type: ignore[arg-type]
