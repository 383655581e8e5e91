"""Reads and writes autoquant's choice of formats as a JSON file that people can edit."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from trt_quant.common.files import FilePath, as_path, replacing
from trt_quant.common.text import did_you_mean
from trt_quant.errors import TrtQuantError
from trt_quant.quantization import rtn
from trt_quant.quantization.weights import Weight
from trt_quant.targets import capabilities
from trt_quant.targets.toolchain import Toolchain

_VERSION_KEY = "trt_quant_choice"
# Version 1 implies absmax scales, and version 2 searched ones.
_ABSMAX, _SEARCHED = 1, 2
_LARGEST_FILE = 2**26
_REMEDY = "Pass a file that autoquant(..., save_choice=path) wrote."


def write_choice(
    path: FilePath, weights: Sequence[Weight], choice: Mapping[Weight, str], is_searched: bool
) -> None:
    formats = {weight.name: choice.get(weight, rtn.FLOAT) for weight in weights}
    content = {_VERSION_KEY: _SEARCHED if is_searched else _ABSMAX, "formats": formats}
    with replacing(path) as stream:
        stream.write(json.dumps(content, indent=2).encode() + b"\n")


def read_choice(
    path: FilePath, weights: Sequence[Weight], toolchain: Toolchain | None
) -> tuple[dict[Weight, str], bool]:
    """Return the formats, and whether their scales are searched."""
    file = as_path(path)
    try:
        with open(file, "rb") as stream:
            data = _parsed(stream.read(_LARGEST_FILE))
        return as_choice(data["formats"], weights, toolchain), data[_VERSION_KEY] == _SEARCHED
    except OSError as error:
        cause, remedy = f"it can't be read ({error.strerror})", _REMEDY
    except TrtQuantError as error:
        cause, remedy = error.cause, error.remedy or _REMEDY
    raise TrtQuantError(cause, where=os.fspath(path), remedy=remedy)


def _parsed(content: bytes) -> dict[str, Any]:
    try:
        data = json.loads(content, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise TrtQuantError(f"it is not JSON ({error})") from None
    if not isinstance(data, dict) or _VERSION_KEY not in data:
        raise TrtQuantError(f"it is no saved choice: the key {_VERSION_KEY!r} is missing")
    if data[_VERSION_KEY] not in (_ABSMAX, _SEARCHED):
        raise TrtQuantError(
            f"its version is {data[_VERSION_KEY]!r}, and this trt_quant reads up to version {_SEARCHED}",
            remedy="Upgrade trt_quant, or run the search again.",
        )
    if not isinstance(data.get("formats"), dict):
        raise TrtQuantError("'formats' must be an object with a format for each weight")
    return data


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    unique: dict[str, Any] = {}
    for key, value in pairs:
        if unique.setdefault(key, value) != value:
            raise TrtQuantError(f"{key!r} is there twice, with different values", remedy="Keep one.")
    return unique


def as_choice(
    formats: dict[str, Any], weights: Sequence[Weight], toolchain: Toolchain | None
) -> dict[Weight, str]:
    names = [weight.name for weight in weights]
    if unknown := sorted(formats.keys() - set(names)):
        hint = did_you_mean(unknown[0], [name for name in names if name not in formats])
        raise TrtQuantError(
            f"the model has no weight {unknown[0]!r} to quantize",
            remedy=hint or "Pass the model that the choice was made for.",
        )
    if missing := [name for name in names if name not in formats]:
        raise TrtQuantError(
            f"it has no format for {missing[0]!r}",
            remedy='Pass the model that the choice was made for, or add that weight as "float".',
        )
    return {weight: _format_for(weight, formats[weight.name], toolchain) for weight in weights}


def _format_for(weight: Weight, written: Any, toolchain: Toolchain | None) -> str:
    name = written.strip().lower() if isinstance(written, str) else ""
    allowed = [other for other in (rtn.FLOAT, *rtn.FORMATS) if rtn.suits(weight, other)]
    if name not in allowed:
        raise TrtQuantError(
            f"{written!r} is no format for {weight.name}", remedy=f"Choose among {', '.join(allowed)}."
        )
    if (
        toolchain
        and name != rtn.FLOAT
        and not capabilities.has_type(rtn.FORMATS[name].family, toolchain.oldest, toolchain.rtx)
    ):
        raise TrtQuantError(
            f"{weight.name} is in {name}, which sm{toolchain.oldest} does not have",
            remedy="Run the search again for this target.",
        )
    return name
