"""Runs each case in a process of its own, so that memory is its own and a crash is only a failed case."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.records import Case

_ROOT = Path(__file__).parents[1]
_LIMIT_SECONDS = 1800


def run_case(
    case: Case, target: str, *, evaluate: bool, cached: bool
) -> tuple[dict[str, float], dict[str, str]]:
    """Its metrics, and for whatever failed, the reason. With `cached`, trt_quant compiles a second time."""
    with tempfile.TemporaryDirectory() as folder:
        metrics, notes = _in_new_process(case, target, evaluate, Path(folder))
        if cached and case.backend == "trt_quant" and "failure" not in notes:
            again, _ = _in_new_process(case, target, False, Path(folder))
            if "cached_compile_seconds" in again:
                metrics["cached_compile_seconds"] = again["cached_compile_seconds"]
            else:
                notes["cache"] = "the second compilation missed the cache"
    return metrics, notes


def _in_new_process(case: Case, target: str, evaluate: bool, folder: Path) -> tuple[Any, Any]:
    output = folder / "result.json"
    output.write_text('{"metrics": {}, "notes": {}}')
    arguments = str(output), case.model, case.recipe, case.backend, target, str(evaluate)
    environment = {**os.environ, "TRT_QUANT_CACHE": "on", "TRT_QUANT_CACHE_DIR": str(folder / "cache")}
    try:
        done = subprocess.run(
            [sys.executable, "-m", "benchmarks.case", *arguments],
            cwd=_ROOT,
            env=environment,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_LIMIT_SECONDS,
        )
        ending = done.returncode and f"the process ended with status {done.returncode}: {done.stderr[-200:]}"
    except subprocess.TimeoutExpired:
        ending = f"it took over {_LIMIT_SECONDS} s"
    result = json.loads(output.read_text())
    if ending:
        result["notes"]["accuracy" if "plan_bytes" in result["metrics"] else "failure"] = ending
    return result["metrics"], result["notes"]
