"""Runs each case in a process of its own, so that a crash or a hang costs only that case."""

import contextlib
import dataclasses
import io
import multiprocessing
import time

import psutil

from benchmarks.sweep.checkpoint import run_checkpoint
from benchmarks.sweep.generation import run_generation
from benchmarks.sweep.trial import Outcome, Result, run_case

CHECKS = {"engine": run_case, "checkpoint": run_checkpoint, "generation": run_generation}
_MOST_BYTES = 6 * 2**30


def run_isolated(case, check, target, most_seconds):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.sweep.warm_up"])
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_report, args=(sender, case, check, target))
    process.start()
    sender.close()
    started = time.monotonic()
    try:
        result = _wait(case, receiver, psutil.Process(process.pid), most_seconds)
    except (EOFError, psutil.NoSuchProcess):
        process.join()
        result = Result(case, Outcome.CRASHED, f"the process ended with {process.exitcode}")
    finally:
        process.kill()
        process.join()
    return dataclasses.replace(result, check=check, seconds=round(time.monotonic() - started, 1))


def _report(sender, case, check, target):
    # A failed export prints its whole graph.
    with contextlib.redirect_stderr(io.StringIO()):
        sender.send(CHECKS[check](case, target))


def _wait(case, receiver, process, most_seconds):
    """The limit is on CPU time, so that a busy machine changes no outcome."""
    while not receiver.poll(0.5):
        family = [process, *process.children(recursive=True)]
        try:
            seconds = sum(sum(member.cpu_times()[:4]) for member in family)
        except psutil.NoSuchProcess:
            continue
        if seconds > most_seconds or process.memory_info().rss > _MOST_BYTES:
            for child in family[1:]:
                child.kill()
            limit = f"{most_seconds} s" if seconds > most_seconds else f"{_MOST_BYTES >> 30} GiB"
            return Result(case, Outcome.OUT_OF_TIME, f"stopped at {limit}")
    return receiver.recv()
