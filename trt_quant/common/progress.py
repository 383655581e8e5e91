"""Shows what a long job is doing."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

_Item = TypeVar("_Item")
_WIDTH = 20


class Progress:
    """A spinner with the current stage. It also keeps the seconds that each stage took."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._display: Any = None
        self._stage = ""

    @property
    def is_shown(self) -> bool:
        return self._display is not None

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        started, self._stage = time.perf_counter(), name
        with contextlib.ExitStack() as stack:
            if sys.stderr is not None and sys.stderr.isatty():
                self._display = stack.enter_context(_display())
                self._display.add_task(name)
            try:
                yield
            finally:
                self._display = None
                self.seconds[name] = self.seconds.get(name, 0.0) + time.perf_counter() - started

    def detail(self, text: str) -> None:
        if self._display is not None:
            self._display.update(self._display.task_ids[0], description=f"{self._stage}: {text}")


def _display() -> Any:
    from rich import progress
    from rich.console import Console

    columns = progress.SpinnerColumn(), progress.TextColumn("{task.description}", markup=False)
    return progress.Progress(
        *columns, progress.TimeElapsedColumn(), console=Console(stderr=True), transient=True
    )


def track(progress: Progress, items: Sequence[_Item], noun: str) -> Iterator[_Item]:
    """Yield the items, and show a bar with the number of the current one."""
    for done, item in enumerate(items):
        filled = _WIDTH * done // len(items)
        progress.detail(f"[{'#' * filled:-<{_WIDTH}}] {noun} {done + 1} of {len(items)}")
        yield item
