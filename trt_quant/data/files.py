"""Opens the data that ``--calibration`` or ``--data`` names, without importing torch."""

from __future__ import annotations

import codecs
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trt_quant.common.files import FilePath, as_path
from trt_quant.common.quiet import warn
from trt_quant.common.text import encoding_of
from trt_quant.errors import TrtQuantError

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")

_LARGEST_TEXT = 2**24
_REMEDY = (
    "Pass a UTF-8 file with a text on each line, JSON Lines, a folder, or a .safetensors file of inputs."
)
_JSON_REMEDY = 'Write one object on each line, such as {"text": "..."}.'
_TEXT_FIELDS = ("text", "content", "sentence", "document")
_NO_TEXTS = ("id", "uuid", "label", "url", "source", "language")
_EXCHANGES = (
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("instruction", "input", "output"),
    ("instruction", "output"),
)
_GAP = re.compile(r"[\s\ufeff]*")

SUFFIXES = {
    "images": (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".ppm"),
    "audio": (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff"),
    "text": (".txt", ".md", *JSON_SUFFIXES),
}


def read_texts(file: Path) -> tuple[str, ...]:
    """Return the file's lines, or the text of each JSON record. Blank ones are left out."""
    try:
        text, is_whole = _decoded(file)
        if "\0" in text:
            raise TrtQuantError("it holds NUL bytes, so it is no text")
        is_json = file.suffix.lower() in JSON_SUFFIXES
        found = _texts_of_json(text, is_whole) if is_json else re.split(r"\r\n?|\n", text)
        texts = tuple(filter(None, (one.strip().strip("\ufeff") for one in found)))
        if not texts:
            raise TrtQuantError("it holds no text")
    except TrtQuantError as error:
        raise TrtQuantError(error.cause, where=str(file), remedy=error.remedy or _REMEDY) from None
    if not is_whole:
        warn(f"{file}: only its first {_LARGEST_TEXT >> 20} MiB are read.")
    return texts


def _decoded(file: Path) -> tuple[str, bool]:
    try:
        with open(file, "rb") as stream:
            content = stream.read(_LARGEST_TEXT)
            is_whole = not stream.read(1)
        # A large file is cut, perhaps within a character.
        text = codecs.getincrementaldecoder(encoding_of(content))().decode(content, is_whole)
    except OSError as error:
        raise TrtQuantError(f"it can't be read ({error.strerror})") from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise TrtQuantError(f"line {line} is not UTF-8") from None
    return text.removesuffix("\x1a"), is_whole


def _texts_of_json(text: str, is_whole: bool) -> Iterator[str]:
    """Read values one after the other, so that a record may span lines, and a file may be one list."""
    decoder, end = json.JSONDecoder(), 0
    text = text if is_whole else text[: text.rfind("\n") + 1]
    while (start := _GAP.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, end = decoder.raw_decode(text, start)
            is_list = isinstance(value, list) and not _is_chat(value)
            yield from map(text_of, value if is_list else [value])
        except json.JSONDecodeError as error:
            cause = f"line {error.lineno} is not JSON ({error.msg})"
            cut = f"it is one JSON value of more than {_LARGEST_TEXT >> 20} MiB"
            raise TrtQuantError(cause if is_whole or end else cut, remedy=_JSON_REMEDY) from None
        except (TrtQuantError, RecursionError, ValueError) as error:
            line = text.count("\n", 0, start) + 1
            cause = error.cause if isinstance(error, TrtQuantError) else "it can't be parsed"
            raise TrtQuantError(f"in the record at line {line}, {cause}", remedy=_JSON_REMEDY) from None


def text_of(record: Any) -> str:
    """Return the text of a string, a chat, or an object with one of the usual fields or only one string."""
    if isinstance(record, str):
        # JSON can hold lone surrogates, which no tokenizer takes.
        return record.encode(errors="replace").decode()
    if _is_chat(record):
        return "\n".join(text_of(message["content"] or "") for message in record)
    if not isinstance(record, Mapping):
        raise TrtQuantError(f"{json.dumps(record, default=repr):.40} is no text", remedy=_JSON_REMEDY)
    fields = {str(name).strip().lower(): value for name, value in record.items()}
    if name := next((name for name in (*_TEXT_FIELDS, "messages") if name in fields), None):
        return text_of("" if fields[name] is None else fields[name])
    strings = {
        name: value for name, value in fields.items() if isinstance(value, str) and name not in _NO_TEXTS
    }
    names = next((names for names in _EXCHANGES if strings.keys() >= set(names)), tuple(strings))
    if len(names) != 1 and names not in _EXCHANGES:
        found = f"any of {', '.join(names)} could be the text" if names else "no other field holds one"
        raise TrtQuantError(f"there is no field 'text', and {found}", remedy=_JSON_REMEDY)
    return "\n".join(text_of(strings[name]) for name in names if strings[name])


def _is_chat(value: Any) -> bool:
    is_list = isinstance(value, list) and bool(value)
    return is_list and all(isinstance(one, Mapping) and {"role", "content"} <= one.keys() for one in value)


@dataclass(frozen=True)
class TensorFile:
    """A safetensors file with a model's inputs, by name."""

    path: Path


@dataclass(frozen=True)
class Folder:
    """The files in a folder and its subfolders, in the order of their names. One image is a folder of one."""

    path: Path
    files: tuple[Path, ...]

    def of_kind(self, kind: str) -> list[Path]:
        files = [file for file in self.files if file.suffix.lower() in SUFFIXES[kind]]
        if not files:
            raise TrtQuantError(
                f"the model takes {kind}, and there is no such file here",
                where=str(self.path),
                remedy=f"Pass a folder with files that end in {', '.join(SUFFIXES[kind])}.",
            )
        return files


def open_data(path: FilePath) -> tuple[str, ...] | TensorFile | Folder:
    """Return a file's texts, or a handle to data that only the model's processor can prepare."""
    path = as_path(path)
    suffix = path.suffix.lower()
    if os.path.isdir(path):
        if not (files := _files_in(path)):
            raise TrtQuantError("this folder is empty", where=str(path), remedy="Put the data into it.")
        return Folder(path, files)
    if os.path.isfile(path) and suffix == ".safetensors":
        return TensorFile(path)
    if os.path.isfile(path) and suffix in (*SUFFIXES["images"], *SUFFIXES["audio"]):
        return Folder(path, (path,))
    return read_texts(path)


def _files_in(folder: Path) -> tuple[Path, ...]:
    files: list[Path] = []
    for parent, folders, names in os.walk(folder):
        # Skip macOS's AppleDouble files.
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        files += (Path(parent, name) for name in names if not name.startswith("."))
    return tuple(sorted(files))
