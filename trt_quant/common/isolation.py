"""Runs native code so that its crash does not end the caller's process, and Ctrl-C still stops it."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import gc
import multiprocessing
import os
import pickle
import signal
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing.connection import Connection
from typing import Any, BinaryIO

Say = Callable[[str], None]
Work = Callable[[Say, threading.Event], tuple[Any, Any]]
"""Takes a status callback and a stop event. Returns a buffer and its metadata."""

_STOP_POLL_SECONDS = 0.05
_PRINTED_BYTES = 2000


class Crash(Exception):
    """The child process ended without a result. The message says how, and what it printed last."""


def run_in_child(work: Work, say: Say) -> tuple[bytes, Any]:
    """Run the work in a forked process, which sees this one's memory and can't harm it."""
    # Forking runs Python's hooks for it, which would swallow a Ctrl-C in the main thread.
    return run_in_thread(functools.partial(_fork, work), say)


def _fork(work: Work, say: Say, stop: threading.Event) -> tuple[bytes, Any]:
    receiving, sending = multiprocessing.Pipe(duplex=False)
    with receiving, tempfile.TemporaryFile() as printed:
        with sending:
            # Not multiprocessing.Process, which refuses to start in a daemon such as a Pool's worker.
            if (child := os.fork()) == 0:
                try:
                    receiving.close()
                    _be_the_child(work, sending, printed)
                finally:
                    os._exit(0)
        try:
            result = _receive(receiving, say, stop)
        finally:
            ending = _end(child)
        if result is None:
            printed.seek(max(printed.seek(0, os.SEEK_END) - _PRINTED_BYTES, 0))
            raise Crash(f"{ending}. {printed.read().decode(errors='replace')}".strip(". \n"))
    if isinstance(result[1], Exception):
        raise result[1]
    return result


def _be_the_child(work: Work, connection: Connection, printed: BinaryIO) -> None:
    """Send each status as a string, then the notes in a tuple, then the buffer."""
    import resource

    # The parent decides when to stop, and its garbage is not the child's to finalize.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.disable()
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for stream in (1, 2):
        os.dup2(printed.fileno(), stream)
    try:
        content, notes = work(connection.send, threading.Event())
    except Exception as error:
        content, notes = b"", _portable(error)
    connection.send((notes,))
    connection.send_bytes(content)


def _receive(connection: Connection, say: Say, stop: threading.Event) -> tuple[bytes, Any] | None:
    with contextlib.suppress(EOFError, OSError):  # The child has died.
        while not stop.is_set():
            if not connection.poll(_STOP_POLL_SECONDS):
                continue
            if not isinstance(message := connection.recv(), str):
                return connection.recv_bytes(), message[0]
            say(message)
    return None


def _portable(error: Exception) -> Exception:
    """Return the error if it survives pickling, and otherwise one with the same text."""
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")


def _end(child: int) -> str:
    """Kill the child unless it has ended, and say how it did."""
    try:
        os.kill(child, signal.SIGKILL)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    except (ChildProcessError, ProcessLookupError):  # The caller ignores SIGCHLD, so the status is gone.
        return "it ended"
    return signal.strsignal(-code) or f"signal {-code}" if code < 0 else f"it ended with status {code}"


def run_in_thread(work: Work, say: Say = lambda text: None) -> tuple[Any, Any]:
    """Run the work in another thread, and ask it to stop if this one is interrupted.

    Python raises KeyboardInterrupt in the main thread only. If that happened in a callback from native code,
    such as a logger, the native code would swallow it.
    """
    stop, result = threading.Event(), Future[tuple[Any, Any]]()

    def run() -> None:
        try:
            result.set_result(work(say, stop))
        except BaseException as error:
            result.set_exception(error)

    try:
        # An executor would refuse the work once the main thread has ended.
        threading.Thread(target=run).start()
        return result.result()
    finally:
        stop.set()
