"""Continuous batching: in each turn one prompt gets a chunk of its prefill, and all other rows a token."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections import deque
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from trt_quant.errors import TrtQuantError
from trt_quant.generation.runner import LanguageModelRunner, using
from trt_quant.serving.errors import BadField, QueueFull, Stopped
from trt_quant.serving.health import Health
from trt_quant.serving.jobs import Job, JobMaker, Piece
from trt_quant.serving.rows import Prefill, SeparateRows, SharedRows, why_rows_take_turns
from trt_quant.serving.sampling import asked_scores, sample

_FAILED = Piece("", "error")

_logger = logging.getLogger(__name__)


class Scheduler:
    """Owns the queue, and the thread that runs the model.

    Attributes:
        jobs: Makes what `submit` takes.
    """

    def __init__(
        self, runner: LanguageModelRunner, simulate: bool, max_waiting: int, max_rows: int | None = None
    ) -> None:
        self._device = runner.choose_device(simulate)
        self.jobs, self.health = JobMaker(runner, self._device), Health(simulate)
        count = min(max_rows or runner.max_batch, runner.max_batch)
        self._model = (SeparateRows if why_rows_take_turns(runner) else SharedRows)(runner, simulate, count)
        self._rows, self._capacity = range(count), max_waiting + count
        self._waiting, self._running = deque[Job](), dict[int, Job]()
        self._joining: tuple[int, Prefill] | None = None
        self._changed, self._is_closed = threading.Condition(), False
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def waiting(self) -> int:
        with self._changed:
            return sum(not job.is_cancelled for job in self._waiting)

    def check_room(self, count: int, field: str = "prompt") -> None:
        """Raise unless `count` more jobs could be queued now."""
        if count > self._capacity:
            cause = f"it asks for {count} answers, and the server holds {self._capacity}"
            raise BadField(field, cause, remedy="Send fewer at a time.")
        with self._changed:
            if self._is_closed:
                raise Stopped
            self._waiting = deque(job for job in self._waiting if not job.is_cancelled)
            if len(self._waiting) + count + self.running > self._capacity:
                raise QueueFull

    def submit(self, jobs: Sequence[Job]) -> None:
        """Queue all the jobs, or none."""
        with self._changed:
            self.check_room(len(jobs))
            self._waiting += jobs
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join()

    def _work(self) -> None:
        try:
            with torch.no_grad(), using(self._device):
                while self._wait():
                    self._prefill()
                    self._decode()
        finally:
            with self._changed:
                self.health.has_failed |= not self._is_closed
                self._is_closed = True
            for job in (*self._running.values(), *self._waiting):
                _emit(job, _FAILED)

    def _wait(self) -> bool:
        """Free the rows of cancelled jobs, and wait for work. Return whether to go on."""
        for row in [row for row, job in self._running.items() if job.is_cancelled]:
            self._leave(row, None)
        with self._changed:
            self._changed.wait_for(
                lambda: self._is_closed or self.health.has_failed or self._waiting or self._running
            )
        return not (self._is_closed or self.health.has_failed)

    def _prefill(self) -> None:
        self._joining = self._joining or self._admit()
        if self._joining is None:
            return
        row, steps = self._joining
        with self._guarding([row]):
            if (logits := next(steps)) is not None:
                self._joining = None
                if self._running[row].max_tokens:
                    self._advance([row], logits)
                else:
                    self._leave(row, Piece("", "length"))

    def _admit(self) -> tuple[int, Prefill] | None:
        free = [row for row in self._rows if row not in self._running]
        with self._changed:
            while free and self._waiting:
                if not (job := self._waiting.popleft()).is_cancelled:
                    self._running[free[0]] = job
                    return free[0], self._model.prefill(job, free)
        return None

    def _decode(self) -> None:
        for rows in self._model.groups([row for row, job in self._running.items() if job.tokens]):
            with self._guarding(rows):
                self._advance(rows, self._model.decode({row: self._running[row] for row in rows}))

    @contextlib.contextmanager
    def _guarding(self, rows: Sequence[int]) -> Iterator[None]:
        """A failure ends only the jobs that it touches, unless it has taken the GPU with it."""
        try:
            yield
        except Exception as error:
            refusal = error if isinstance(error, BadField) else None
            if refusal is None:
                _logger.exception("The model failed on a request")
            self.health.check()
            for row in self._running.keys() & set(rows):
                self._leave(row, _FAILED._replace(refusal=refusal))

    def _advance(self, rows: Sequence[int], logits: Tensor) -> None:
        """Give each row its next token."""
        jobs = [self._running[row] for row in rows]
        samplers = [job.sampler for job in jobs]
        tokens = sample(logits, samplers)
        scores = asked_scores(logits, samplers, tokens)
        for n, (row, job, token) in enumerate(zip(rows, jobs, tokens, strict=True)):
            with self._guarding([row]):
                if isinstance(token, TrtQuantError):
                    raise token
                if (piece := job.add(token, scores.get(n))).finish:
                    self._leave(row, piece)
                elif piece.text or piece.score:
                    job.emit(piece)

    def _leave(self, row: int, last: Piece | None) -> None:
        job = self._running.pop(row)
        self._joining = None if self._joining and self._joining[0] == row else self._joining
        self._model.leave(row, has_failed=last is not None and last.finish == "error")
        if last is not None:
            _emit(job, last)


def _emit(job: Job, last: Piece) -> None:
    try:
        job.emit(last)
    except Exception:  # The thread must outlive a client that can't be reached.
        _logger.exception("An answer could not be sent")
