import functools
import gc
import logging
import os
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

from tests.helpers.browser import browser  # noqa: F401

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Tests must run the compiler, and leave the user's cache alone.
os.environ["TRT_QUANT_CACHE"] = "off"

# For the workers and their subprocesses. Fresh pages are slow, and each build clears 64 MB of its own:
# keep one heap for all threads, in huge pages, and reuse what is freed.
_MALLOC = {"hugetlb": 1, "arena_max": 1, "mmap_threshold": 2**28, "trim_threshold": 2**30}
os.environ.setdefault("GLIBC_TUNABLES", ":".join(f"glibc.malloc.{k}={v}" for k, v in _MALLOC.items()))

_STARTUP = str(Path(__file__).parent / "helpers" / "startup")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), _STARTUP)))

if "PYTEST_XDIST_WORKER" in os.environ:
    # There is a worker for each core.
    os.environ["OMP_NUM_THREADS"] = "1"

# These start first, so that no worker is left with one of them when the others are done.
LONGEST_FILES = (
    "end_to_end/test_docs.py",
    "compiler/passes/layers/test_decoding.py",
    "quantization/test_pretrained.py",
    "generation/test_pretrained.py",
    "end_to_end/conformance/test_own_samples.py",
    "end_to_end/test_torchserve_server.py",
    "end_to_end/test_triton_server.py",
    "end_to_end/recipes/test_every_recipe.py",
    "end_to_end/recipes/test_support_table.py",
    "end_to_end/recipes/test_properties.py",
    "end_to_end/recipes/test_pretrained.py",
    "end_to_end/test_fusion.py",
    "verification/test_faults.py",
)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting imports millions of objects that stay, which each garbage collection would scan."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(100_000)
        gc.enable()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """Likewise for what a test imports and caches. Its garbage is freed first."""
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()


@pytest.hookimpl(wrapper=True, specname="pytest_runtest_protocol")
def pytest_build_without_forking(item):
    """Run the builder in a thread, as on a GPU. Forking this large process doubles a small build's time.

    A test that may crash the builder needs the marker `forks`, or the crash ends pytest's process.
    """
    if any(map(item.get_closest_marker, ("forks", "conformance", "exhaustive"))):
        return (yield)
    with mock.patch("trt_quant.common.isolation._fork", lambda work, say, stop: work(say, stop)):
        return (yield)


def _with_room_for_frames(function):
    """CPython keeps frames in blocks of 16 kB, and maps and unmaps one whenever a call crosses into it.

    Export's deep calls do so 20,000 times for a small model. This frame's size gets it a block of 1 MB, half
    of which is left for the frames below.
    """
    function()


_with_room_for_frames.__code__ = _with_room_for_frames.__code__.replace(co_stacksize=2**16)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    with mock.patch.object(item, "runtest", functools.partial(_with_room_for_frames, item.runtest)):
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(name):
    """Apply the marker `slow_except` to the cases of one test."""
    made = yield
    cases = [item for item in made if isinstance(item, pytest.Function)] if isinstance(made, list) else []
    if cases and (marker := cases[0].get_closest_marker("slow_except")):
        if unknown := set(marker.args) - {case.callspec.id for case in cases}:
            pytest.fail(f"{name} has no case named {sorted(unknown)}", pytrace=False)
        for case in cases:
            if case.callspec.id not in marker.args:
                case.add_marker("slow")
    return made


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    # Imported late, so that the process that only hands out tests need not.
    import torch

    # pytest gives handlers to each logger that does not propagate, which turns on torch's costly trace log.
    traces = logging.getLogger("torch.__trace")
    traces.handlers.clear()
    traces.propagate = True

    ranks = {config.rootpath / "tests" / name: rank for rank, name in enumerate(LONGEST_FILES)}
    items.sort(key=lambda item: ranks.get(item.path, len(ranks)))
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="runs a plan, which needs an NVIDIA GPU"))


@pytest.fixture(autouse=True)
def _seeded():
    import torch

    # With no GPU, torch would format the call stack for each kind of device.
    (torch if torch.cuda.is_available() else torch.default_generator).manual_seed(0)


@pytest.fixture
def all_large(monkeypatch):
    """Treat a tiny model's files and tensors as a large one's, which are mapped."""
    monkeypatch.setattr("trt_quant.common.mapped_file.SMALLEST_MAPPED_FILE", 1)
    monkeypatch.setattr("trt_quant.common.mapped.SMALLEST_SPILLED", 256)
