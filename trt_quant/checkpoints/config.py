"""A checkpoint's JSON files, with errors that name the file and the field."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trt_quant.checkpoints.folder import DOWNLOAD_AGAIN, file_in
from trt_quant.errors import TrtQuantError

MAX_JSON_BYTES = 64 * 2**20

_REQUIRED: Any = object()
_KIND_NAMES = {str: "a string", int: "an integer", bool: "true or false", list: "a list", dict: "an object"}


@dataclass(frozen=True)
class Settings:
    """A JSON object within `file`, at the dotted path `prefix`. A null value counts as absent."""

    file: Path
    values: dict[str, Any]
    prefix: str = ""

    @classmethod
    def read(cls, folder: Path, name: str) -> Settings:
        path = file_in(folder, name)
        return cls(path, parse_object(_content(path), path))

    @classmethod
    def read_list_if_present(cls, folder: Path, name: str) -> list[Settings]:
        """Read a file that holds a list of objects."""
        if not (folder / name).exists():
            return []
        items = _parse(_content(path := file_in(folder, name)), path)
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            raise TrtQuantError("expected a JSON list of objects", where=str(path), remedy=DOWNLOAD_AGAIN)
        return [cls(path, item, f"[{index}].") for index, item in enumerate(items)]

    @classmethod
    def read_if_present(cls, folder: Path, name: str) -> Settings | None:
        path = folder / name
        return cls.read(folder, name) if path.exists() or path.is_symlink() else None

    def __bool__(self) -> bool:
        return bool(self.values)

    def get(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        value = self.values.get(key)
        if value is None:
            if default is _REQUIRED:
                raise self.error(key, "is missing")
            return default
        if type(value) is not kind:
            raise self.error(key, f"must be {_KIND_NAMES[kind]}, not {json.dumps(value):.60}")
        return value

    def size(self, key: str, default: Any = _REQUIRED) -> Any:
        value = self.get(key, int, default)
        if value is not None and value < 1:
            raise self.error(key, f"must be positive, not {value}")
        return value

    def strings(self, key: str) -> list[str]:
        items = self.get(key, list, [])
        if not all(isinstance(item, str) for item in items):
            raise self.error(key, "must be a list of strings")
        return items

    def child(self, key: str) -> Settings:
        return Settings(self.file, self.get(key, dict, {}), f"{self.prefix}{key}.")

    def matches(self, key: str, pattern: str, name: str) -> bool:
        """Whether a regular expression, found under `key`, matches the start of `name`."""
        try:
            return re.match(pattern, name) is not None
        except re.error as error:
            raise self.error(key, f"has the invalid pattern {pattern!r} ({error})") from None

    def error(self, key: str, cause: str, remedy: str = "Correct it, or export again.") -> TrtQuantError:
        return TrtQuantError(f"{self.prefix}{key} {cause}", where=str(self.file), remedy=remedy)


def _content(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_JSON_BYTES + 1)
    except OSError as error:
        raise unreadable(path, error) from None
    if len(data) > MAX_JSON_BYTES:
        cause = f"this file is over the limit of {MAX_JSON_BYTES >> 20} MiB"
        raise TrtQuantError(cause, where=str(path), remedy=DOWNLOAD_AGAIN)
    return data


def parse_object(data: bytes | str, path: Path) -> dict[str, Any]:
    if not isinstance(values := _parse(data, path), dict):
        raise TrtQuantError("expected a JSON object", where=str(path), remedy=DOWNLOAD_AGAIN)
    return values


def _parse(data: bytes | str, path: Path) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in pairs:
            if key in values and values[key] != value:
                raise TrtQuantError(f"{key} appears twice", where=str(path), remedy="Keep one of them.")
            values[key] = value
        return values

    try:
        # Given bytes, json finds the encoding and skips a BOM.
        return json.loads(data, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise TrtQuantError(f"invalid JSON ({error})", where=str(path), remedy=DOWNLOAD_AGAIN) from None


def unreadable(path: Path, error: OSError) -> TrtQuantError:
    cause = f"this file can't be read ({error.strerror or error})"
    return TrtQuantError(cause, where=str(path), remedy="Check its permissions.")
