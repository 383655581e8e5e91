"""Opens the data that ``--calibration`` or ``--data`` names, without importing torch."""

from __future__ import annotations

import codecs
import json
import mimetypes
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from trt_quant.common.files import FilePath, as_path
from trt_quant.common.quiet import warn
from trt_quant.common.text import abridged, encoding_of
from trt_quant.data.records import Pair, is_chat, texts_of
from trt_quant.errors import TrtQuantError

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")

_LARGEST_TEXT = 2**24
_REMEDY = (
    "Pass a UTF-8 file with a text on each line, JSON Lines, a folder, or a .safetensors file of inputs."
)
_JSON_REMEDY = 'Write one object on each line, such as {"text": "..."}.'
_GAP = re.compile(r"[\s\ufeff]*")

SUFFIXES = {
    "images": (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".ppm"),
    "audio": (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff"),
    "text": (".txt", ".md", *JSON_SUFFIXES),
}


def read_texts(file: Path, field: str | None = None) -> tuple[str, ...]:
    """Return the file's lines, or the text of each JSON record. Blank ones are left out."""
    try:
        text, is_whole = _decoded(file)
        if "\0" in text:
            raise TrtQuantError("it holds NUL bytes, so it is no text")
        is_json = file.suffix.lower() in JSON_SUFFIXES
        found = _texts_of_json(text, is_whole, field) if is_json else re.split(r"\r\n?|\n", text)
        texts = tuple(filter(None, map(_stripped, found)))
        if not texts:
            raise TrtQuantError("it holds no text")
    except TrtQuantError as error:
        raise TrtQuantError(error.cause, where=str(file), remedy=error.remedy or _REMEDY) from None
    if file.suffix.lower() in (".csv", ".tsv"):
        warn(f"{file}: each line is one text, with all its columns. Save the text column as JSON Lines.")
    if not is_whole:
        warn(f"{file}: only its first {_LARGEST_TEXT >> 20} MiB are read.")
    return texts


def _stripped(text: str) -> str:
    return text if isinstance(text, Pair) else text.strip().strip("\ufeff")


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


def _texts_of_json(text: str, is_whole: bool, field: str | None) -> Iterator[str]:
    """Read values one after the other, so that a record may span lines, and a file may be one list."""
    decoder, end = json.JSONDecoder(), 0
    text = text if is_whole else text[: text.rfind("\n") + 1] or text
    while (start := _GAP.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, end = decoder.raw_decode(text, start)
            is_list = isinstance(value, list) and not is_chat(value)
            for record in value if is_list else [value]:
                yield from texts_of(record, field)
        except json.JSONDecodeError as error:
            cause = f"line {error.lineno} is not JSON ({error.msg})"
            cut = f"it is one JSON value of more than {_LARGEST_TEXT >> 20} MiB"
            raise TrtQuantError(cause if is_whole or end else cut, remedy=_JSON_REMEDY) from None
        except (TrtQuantError, RecursionError, ValueError) as error:
            line = text.count("\n", 0, start) + 1
            ours = error if isinstance(error, TrtQuantError) else TrtQuantError("it can't be parsed")
            cause = f"in the record at line {line}, {ours.cause}"
            raise TrtQuantError(cause, remedy=ours.remedy or _JSON_REMEDY) from None


@dataclass(frozen=True)
class Opened:
    """Data that only a model can prepare. It is still a path, so whatever takes the path takes it too."""

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)


class TensorFile(Opened):
    """A safetensors file with a model's inputs, by name."""


@dataclass(frozen=True)
class Folder(Opened):
    """The files in a folder and its subfolders, in the order of their names. One image is a folder of one."""

    files: tuple[Path, ...]
    text_field: str | None = None

    def has_kind(self, kind: str) -> bool:
        return any(file.suffix.lower() in SUFFIXES[kind] for file in self.files)

    def of_kind(self, kind: str) -> list[Path]:
        files = [file for file in self.files if file.suffix.lower() in SUFFIXES[kind]]
        if not files:
            raise TrtQuantError(
                f"the model takes {kind}, and there is no such file here",
                where=str(self.path),
                remedy=f"Pass a folder with files that end in {', '.join(SUFFIXES[kind])}.",
            )
        # Files of other kinds, such as labels, are expected beside the data.
        others = sorted(set(self.files) - set(files)) if kind != "text" else []
        prefix = kind.removesuffix("s") + "/"
        if names := [one.name for one in others if str(mimetypes.guess_type(one)[0]).startswith(prefix)]:
            warn(f"{self.path}: these are left out, since their formats are not read: {abridged(names)}.")
        return files


def open_data(path: FilePath, text_field: str | None = None) -> tuple[str, ...] | TensorFile | Folder:
    """Return a file's texts, or a handle to data that only the model's processor can prepare."""
    if isinstance(path, TensorFile | Folder):
        return path
    path = as_path(path)
    suffix = path.suffix.lower()
    files = _files_in(path) if os.path.isdir(path) else (path,)
    if not files:
        raise TrtQuantError("this folder is empty", where=str(path), remedy="Put the data into it.")
    if text_field is not None and not any(file.suffix.lower() in JSON_SUFFIXES for file in files):
        remedy = f"Leave it out, or pass a file that ends in {', '.join(JSON_SUFFIXES)}."
        raise TrtQuantError("a text field applies to JSON records only", where=str(path), remedy=remedy)
    if os.path.isfile(path) and suffix == ".safetensors":
        return TensorFile(path)
    if os.path.isdir(path) or (os.path.isfile(path) and suffix in (*SUFFIXES["images"], *SUFFIXES["audio"])):
        return Folder(path, files, text_field)
    return read_texts(path, text_field)


def _files_in(folder: Path) -> tuple[Path, ...]:
    """Follow links, and read each folder once, however many lead to it."""
    files: list[Path] = []
    lost: list[str] = []
    # A link up to one of these would bring in all that lies beside the data.
    seen = set(folder.resolve().parents)
    walk = os.walk(folder, onerror=lambda error: lost.append(str(error.filename)), followlinks=True)
    for parent, folders, names in walk:
        if (real := Path(parent).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        # Skip macOS's AppleDouble files.
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        files += (Path(parent, name) for name in names if not name.startswith("."))
    if lost := lost + [str(file) for file in files if not os.path.exists(file)]:
        warn(f"{abridged(lost)} can't be opened. Check for broken links and for permissions.")
    return tuple(sorted(files))
