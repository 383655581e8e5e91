"""The container: a ZIP archive with a manifest that gives the size and SHA-256 of every other part."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

from trt_quant.common.faults import reporting_memory
from trt_quant.common.files import JSON_LIMIT, FilePath, as_path
from trt_quant.common.mapped_file import MappedFile
from trt_quant.errors import TrtQuantError

FORMAT = "trt-quant"
FORMAT_VERSION = 5
MANIFEST = "manifest.json"
COPY_AGAIN = "Copy the file again, or compile the model again."

_CHUNK = 2**20
ALIGNMENT = 64
# The fixed part of an entry's own header, which ends in the lengths of its name and of its extra fields.
_LOCAL_HEADER = struct.Struct("<26xHH")
_EXTRA_FIELD = struct.Struct("<HH")
_PADDING_ID = 0xD935  # That of Android's zipalign.
_ZIP64_FIELD_BYTES = 20
# What zipfile, json and our own decoding raise on content that is not as it was written.
_SIGNS_OF_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, struct.error, EOFError, OSError, RuntimeError),
    *(LookupError, TypeError, ValueError, AttributeError, OverflowError),
)


class ArchiveWriter:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._zip = archive
        self._parts: dict[str, dict[str, Any]] = {}

    def add(self, name: str, content: bytes | memoryview) -> str:
        digest, view = hashlib.sha256(), memoryview(content)
        entry = zipfile.ZipInfo(name)
        entry.file_size, entry.external_attr = len(view), 0o644 << 16
        entry.compress_type = zipfile.ZIP_DEFLATED if name.endswith(".json") else zipfile.ZIP_STORED
        is_zip64 = len(view) > zipfile.ZIP64_LIMIT // 2
        entry.extra = self._padding(name, is_zip64)
        with self._zip.open(entry, "w", force_zip64=is_zip64) as stream:
            # In pieces that stay in the processor's cache between the checksums and the write.
            for start in range(0, len(view), _CHUNK):
                digest.update(view[start : start + _CHUNK])
                stream.write(view[start : start + _CHUNK])
        self._parts[name] = {"bytes": len(view), "sha256": digest.hexdigest()}
        return name

    def _padding(self, name: str, is_zip64: bool) -> bytes:
        """Return an extra field after which the content is aligned, so that a mapped tensor is."""
        header = _LOCAL_HEADER.size + len(name.encode()) + _EXTRA_FIELD.size + is_zip64 * _ZIP64_FIELD_BYTES
        size = -(self._zip.start_dir + header) % ALIGNMENT
        return _EXTRA_FIELD.pack(_PADDING_ID, size) + bytes(size)

    def add_json(self, name: str, data: Any) -> str:
        content = json.dumps(data, allow_nan=False, separators=(",", ":")).encode()
        if len(content) > JSON_LIMIT:
            raise TrtQuantError(
                f"{name} would be larger than {JSON_LIMIT >> 20} MiB", remedy="Compile the model in parts."
            )
        return self.add(name, content)

    def add_manifest(self, version: int, fields: Mapping[str, Any]) -> None:
        self.add_json(MANIFEST, {"format": FORMAT, "version": version, **fields, "parts": self._parts})


class ArchiveReader:
    """Reads the parts of a file, and checks each against its size and checksum in the manifest."""

    def __init__(self, archive: zipfile.ZipFile, file: BinaryIO) -> None:
        self._zip = archive
        self.file_bytes = os.fstat(file.fileno()).st_size
        self.mapping = MappedFile.if_large(file)
        if MANIFEST not in archive.namelist():
            raise _foreign()
        self.manifest = json.loads(self._read(MANIFEST))
        if not isinstance(self.manifest, dict) or self.manifest.get("format") != FORMAT:
            raise _foreign()
        version = self.manifest["version"]
        if type(version) is not int or version < 1:
            raise ValueError(f"its format's version is {version!r:.40}")
        if version > FORMAT_VERSION:
            raise TrtQuantError(
                f"it has format {version}, which is newer than the format {FORMAT_VERSION} of this release",
                remedy="Upgrade: pip install --upgrade trt-quant",
            )
        for name in self.manifest["parts"]:
            if self._entry(name).file_size != self.size(name):
                raise ValueError(f"{name} has the wrong size")

    def size(self, name: str) -> int:
        return int(self.manifest["parts"][name]["bytes"])

    def read(self, name: str) -> bytes:
        content = self._read(name)
        self._compare(name, hashlib.sha256(content))
        return content

    def view(self, name: str) -> memoryview:
        """Return a part's bytes, which can be written to. Those of a large file stay mapped."""
        if self.mapping is None:
            unfilled = content = memoryview(bytearray(self.size(name)))
            for chunk in self.chunks(name):
                unfilled[: len(chunk)] = chunk
                unfilled = unfilled[len(chunk) :]
            return content
        header = self._entry(name).header_offset
        start = header + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack_from(self.mapping.content, header))
        content = self.mapping.content[start : start + self.size(name)]
        self._compare(name, hashlib.sha256(content))
        return content

    def read_json(self, name: str) -> Any:
        return json.loads(self.read(name))

    def chunks(self, name: str) -> Iterator[bytes]:
        digest = hashlib.sha256()
        with self._zip.open(self._entry(name)) as stream:
            while chunk := stream.read(_CHUNK):
                digest.update(chunk)
                yield chunk
        self._compare(name, digest)

    def check(self) -> None:
        for name in self.manifest["parts"]:
            for _ in self.chunks(name):
                pass

    def _read(self, name: str) -> bytes:
        entry = self._entry(name)
        with self._zip.open(entry) as stream:
            # With no size, zipfile would inflate far more than the entry declares.
            return stream.read(entry.file_size)

    def _compare(self, name: str, digest: Any) -> None:
        if digest.hexdigest() != self.manifest["parts"][name]["sha256"]:
            raise ValueError(f"{name} does not match its checksum")

    def _entry(self, name: str) -> zipfile.ZipInfo:
        entry = self._zip.getinfo(name)
        if name.endswith(".json"):
            if entry.file_size > JSON_LIMIT:
                raise ValueError(f"{name} is larger than the limit of {JSON_LIMIT >> 20} MiB")
        elif entry.compress_type != zipfile.ZIP_STORED or entry.file_size > self.file_bytes:
            raise ValueError(f"{name} is compressed or cut short")
        return entry


@contextlib.contextmanager
def open_archive(path: FilePath) -> Iterator[ArchiveReader]:
    """Open a saved file. Errors from damaged content within the block are raised with the file's name."""
    location = as_path(path)
    try:
        with reporting_memory(os.fspath(path)), _open(location) as stream, _as_zip(stream) as archive:
            yield ArchiveReader(archive, stream)
    except TrtQuantError as error:
        error.where, error.remedy = error.where or os.fspath(path), error.remedy or COPY_AGAIN
        raise
    except _SIGNS_OF_DAMAGE as error:
        detail = f"an entry is missing: {error}" if isinstance(error, KeyError) else str(error)
        raise TrtQuantError(
            f"the file is damaged ({detail[:200]})", where=os.fspath(path), remedy=COPY_AGAIN
        ) from error


def _open(path: os.PathLike[str]) -> BinaryIO:
    remedy = "Pass a file that save() or `trt-quant compile` wrote."
    if not os.path.isfile(path):
        raise TrtQuantError(
            "this is not a regular file" if os.path.exists(path) else "no such file", remedy=remedy
        )
    try:
        return open(path, "rb")
    except OSError as error:
        raise TrtQuantError(
            f"it can't be read ({error.strerror})", remedy="Check its permissions."
        ) from error


def _as_zip(stream: BinaryIO) -> zipfile.ZipFile:
    start = stream.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise TrtQuantError("this is a Git LFS pointer, not the file itself", remedy="Run: git lfs pull")
    if not b"PK\x03\x04".startswith(start[:4]):
        raise _foreign()
    try:
        return zipfile.ZipFile(stream)
    except zipfile.BadZipFile as error:
        raise ValueError("it is cut short, or its index is unreadable") from error


def _foreign() -> TrtQuantError:
    return TrtQuantError(
        "this is not a trt-quant file, or it is damaged",
        remedy="Pass a file that save() or `trt-quant compile` wrote.",
    )
