"""The cache's folder: one saved file for each key, the least recently used removed first."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import logging
import os
import re
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs
from torch.utils import _pytree as pytree

from trt_quant.caching.fingerprint import Unreadable
from trt_quant.caching.key import Request, fingerprint
from trt_quant.errors import TrtQuantError, TrtQuantWarning
from trt_quant.runtime.compiled import CompiledModule
from trt_quant.saving.reading import load
from trt_quant.saving.writing import save

_DEFAULT_BYTES = 10 * 2**30
_ABANDONED_AFTER_SECONDS = 3600
_WARNINGS = "warnings"
# The folder may be the user's own, so nothing else in it is ever removed.
_ENTRY = re.compile(r"[0-9a-f]{64}\.trtq")
_PARTIAL_ENTRY = re.compile(r"\.[0-9a-f]{40}\.[0-9a-f]{8}\.partial")

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Cache:
    """No failure of the cache fails a compilation: it is a miss."""

    folder: Path
    limit: int
    reads: bool
    writes: bool

    @staticmethod
    def from_settings(settings: dict[str, Any]) -> Cache:
        """Takes its own settings out of the dict."""
        folder = settings.pop("engine_cache_dir", None) or os.environ.get("TRT_QUANT_CACHE_DIR")
        limit = settings.pop("engine_cache_size", _DEFAULT_BYTES)
        if not isinstance(limit, int) or limit < 0 or not isinstance(folder, str | os.PathLike | None):
            raise TrtQuantError(
                "the cache's settings are not valid",
                remedy="Give engine_cache_dir a path, and engine_cache_size a number of bytes.",
            )
        is_on = os.environ.get("TRT_QUANT_CACHE", "").strip().lower() not in ("off", "0", "false", "no")
        writes = bool(settings.pop("cache_built_engines", is_on))
        reads = bool(settings.pop("reuse_cached_engines", is_on and writes))
        return Cache(
            Path(folder or platformdirs.user_cache_dir("trt_quant")).expanduser(), limit, reads, writes
        )

    def get_or_compile(self, request: Request, compile: Callable[[], CompiledModule]) -> CompiledModule:
        if not (self.reads or self.writes):
            return compile()
        started = time.perf_counter()
        try:
            before = fingerprint(request)
        except Unreadable as error:
            _log.debug("not cached, because the model reaches a %s, whose state can't be read", error)
            return compile()
        path = self.folder / f"{before.of_everything()}.trtq"
        if self.reads and (compiled := _read(path)):
            compiled.report = dataclasses.replace(
                compiled.report, seconds={"cache": time.perf_counter() - started}
            )
            return compiled
        with warnings.catch_warnings(record=True) as caught:
            compiled = compile()
        messages = [str(warning.message) for warning in caught if warning.category is TrtQuantWarning]
        _warn(messages)
        if self.writes and _survives_saving(compiled):
            with contextlib.suppress(Unreadable, OSError, TrtQuantError):
                # A forward that leaves traces behind may not do the same twice.
                if fingerprint(request).of_structure() == before.of_structure():
                    self._write(path, compiled, messages)
        return compiled

    def _write(self, path: Path, compiled: CompiledModule, messages: list[str]) -> None:
        if compiled.report.plan_bytes + compiled.report.weight_bytes > self.limit:
            return
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        compiled._attachments[_WARNINGS] = json.dumps(messages).encode()
        try:
            # Not forced to disk: an entry that a crash tears fails its checksums.
            save(compiled, path, simulator=True, durable=False)
        finally:
            del compiled._attachments[_WARNINGS]
        self._shrink()

    def _shrink(self) -> None:
        entries = []
        for path in self.folder.iterdir():
            # Another process may be removing it too.
            with contextlib.suppress(OSError):
                status = path.stat()
                if _ENTRY.fullmatch(path.name):
                    entries.append((status.st_mtime_ns, status.st_size, path))
                elif (
                    _PARTIAL_ENTRY.fullmatch(path.name)
                    and time.time() - status.st_mtime > _ABANDONED_AFTER_SECONDS
                ):
                    path.unlink()
        total = 0
        for _, size, path in sorted(entries, reverse=True):
            total += size
            if total > self.limit:
                path.unlink(missing_ok=True)


def _read(path: Path) -> CompiledModule | None:
    try:
        compiled = load(path)
        messages = json.loads(compiled._attachments.pop(_WARNINGS))
    except (TrtQuantError, KeyError):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    _warn(messages)
    return compiled


def _warn(messages: list[str]) -> None:
    for message in messages:
        warnings.warn(message, TrtQuantWarning, stacklevel=3)


def _survives_saving(compiled: CompiledModule) -> bool:
    """A file gives look-alikes of the user's own classes, and a hit must not differ from a miss."""

    def is_plain(structure: pytree.TreeSpec) -> bool:
        kind = structure.type
        is_known = kind in (None, tuple, list, dict) or kind.__module__.startswith("transformers.")
        return is_known and all(map(is_plain, structure.children()))

    signature = compiled._signature
    return all(map(is_plain, (*signature.arguments.values(), signature.output_structure)))
