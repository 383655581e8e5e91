"""Hides the warnings and log lines of the libraries that we call, in the calling thread only.

The user's own are never hidden. Python's switches for both are process-wide, so while any thread is quiet, a
log filter and a warning hook ask which thread and which library emitted it.
"""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import tempfile
import threading
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

from trt_quant.errors import TrtQuantWarning

_LIBRARIES = (
    *("torch", "torchao", "torchvision", "torch_tensorrt", "tensorrt", "tensorrt_rtx", "modelopt", "triton"),
    *("transformers", "diffusers", "peft", "timm", "accelerate", "huggingface_hub", "numpy", "sympy", "PIL"),
)
_STDERR = 2
_NATIVE_MARK = b"[Torch-TensorRT"

# For each quiet thread, a list of our warnings for each open block.
_held: dict[int, list[list[TrtQuantWarning]]] = {}
_hooks = contextlib.ExitStack()
_lock = threading.Lock()


def _debugging(library: str = "trt_quant") -> bool:
    return logging.DEBUG in (logging.getLogger("trt_quant").level, logging.getLogger(library).level)


def _library_of(filename: str) -> str | None:
    """Return the library that has this source file. Some log to the root logger, so names don't tell."""
    folders = ((name, path) for name in _LIBRARIES for path in getattr(sys.modules.get(name), "__path__", ()))
    return next((name for name, folder in folders if filename.startswith(folder + os.sep)), None)


class _MatchesInQuietThreads(type):
    def __subclasscheck__(cls, category: type) -> bool:
        if threading.get_ident() not in _held:
            return False
        if issubclass(category, TrtQuantWarning) or cls is _OwnWarning:
            return issubclass(category, TrtQuantWarning) and cls is _OwnWarning
        # By the code that warns: a library often attributes its warning to the user's line.
        package = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
        is_hidden = (
            package in (*_LIBRARIES, "trt_quant", "typing_extensions") or package in sys.stdlib_module_names
        )
        return is_hidden and not _debugging(package)


class _OwnWarning(Warning, metaclass=_MatchesInQuietThreads):
    """As a filter's category, this matches our warnings in a quiet thread."""


class _LibraryWarning(Warning, metaclass=_MatchesInQuietThreads):
    """As a filter's category, this matches the libraries' warnings in a quiet thread."""


_FILTERS: Any = (("always", _OwnWarning), ("ignore", _LibraryWarning))


@contextlib.contextmanager
def quiet() -> Iterator[list[str]]:
    """Silence the libraries in this thread, unless their logger or ours is set to DEBUG.

    Our own warnings are held back, and each is issued once, at the user's line, when the block ends without
    an error. The list that this yields then has their messages.
    """
    thread = threading.get_ident()
    messages: list[str] = []
    own: list[TrtQuantWarning] = []
    with _lock:
        if not _held:
            _install_hooks()
        _held.setdefault(thread, []).append(own)
        for action, category in _FILTERS:
            warnings.simplefilter(action, category)
    try:
        yield messages
    finally:
        with _lock:
            _held[thread].pop()
            if not _held[thread]:
                del _held[thread]
            if not _held:
                _hooks.close()
    for warning in own:
        if str(warning) not in messages:
            messages.append(str(warning))
            warnings.warn_explicit(warning, type(warning), *_users_line())


def _users_line() -> tuple[str, int]:
    """Return where the user called us. From Python 3.12, ``skip_file_prefixes`` would do this."""
    lines = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe())]
    ours = (os.path.dirname(os.path.dirname(__file__)) + os.sep, contextlib.__file__)
    return next((line for line in lines if not line[0].startswith(ours)), lines[-1])


def _install_hooks() -> None:
    show, make_record = warnings.showwarning, logging.getLogRecordFactory()

    def show_or_hold(
        message: Any, category: type, filename: str, lineno: int, file: Any = None, line: Any = None
    ) -> None:
        blocks = _held.get(threading.get_ident())
        if blocks and issubclass(category, TrtQuantWarning):
            blocks[-1].append(message)
        else:
            show(message, category, filename, lineno, file, line)

    def make_filtered_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        # A filter sees only its own logger's records, and a library makes its loggers while we import it.
        record = make_record(*args, **kwargs)
        if not _is_shown(record) and _is_shown not in (logger := logging.getLogger(record.name)).filters:
            logger.addFilter(_is_shown)
            _hooks.callback(logger.removeFilter, _is_shown)
        return record

    def uninstall() -> None:
        # Another thread may have put in a hook of its own meanwhile.
        if warnings.showwarning is show_or_hold:
            warnings.showwarning = show
        if logging.getLogRecordFactory() is make_filtered_record:
            logging.setLogRecordFactory(make_record)
        filters: Any = warnings.filters
        filters[:] = [one for one in filters if one[2] not in (_OwnWarning, _LibraryWarning)]

    warnings.showwarning = show_or_hold
    logging.setLogRecordFactory(make_filtered_record)
    _hooks.callback(uninstall)


def _is_shown(record: logging.LogRecord) -> bool:
    if threading.get_ident() not in _held or record.levelno > logging.ERROR:
        return True
    return (library := _library_of(record.pathname)) is None or _debugging(library)


@contextlib.contextmanager
def quiet_native_code() -> Iterator[None]:
    """Drop the lines that Torch-TensorRT's C++ code writes to standard error.

    All threads share that stream, so the other lines are passed on when the block ends.
    """
    # Under pythonw there is no standard error.
    if _debugging() or sys.stderr is None:
        yield
        return
    sys.stderr.flush()
    with os.fdopen(os.dup(_STDERR), "wb") as original, tempfile.TemporaryFile() as held:
        os.dup2(held.fileno(), _STDERR)
        try:
            yield
        finally:
            os.dup2(original.fileno(), _STDERR)
            held.seek(0)
            original.writelines(line for line in held if _NATIVE_MARK not in line)
