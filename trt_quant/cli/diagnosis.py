"""The checks of ``trt-quant doctor``. Versions come from metadata; building and running are really tried."""

from __future__ import annotations

import importlib
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import trt_quant
from trt_quant.common import installed
from trt_quant.common.quiet import quiet
from trt_quant.common.text import command_line, first_line
from trt_quant.targets.quirks import Quirk, quirks_of
from trt_quant.targets.toolchain import RTX_ARCHITECTURES

OK, ABSENT, PROBLEM = "ok", "absent", "problem"

# Each library, with the extra that installs it and the module whose import checks it.
_OPTIONAL = {
    "nvidia-modelopt": ("modelopt", "modelopt.torch.quantization"),
    "torchao": ("torchao", "torchao.quantization"),
    "transformers": ("hf", "transformers.modeling_utils"),
    "safetensors": ("hf", "safetensors.torch"),
    "torchserve": ("torchserve", "ts.service"),
    "tritonclient": ("triton", "tritonclient.grpc"),
}
_FRONT_ENDS = {"torch-tensorrt-rtx": "tensorrt-rtx", "torch-tensorrt": "tensorrt"}
_JAVA = {"linux": "sudo apt install openjdk-17-jre-headless", "win32": "winget install Microsoft.OpenJDK.17"}
_RTX_17 = (
    "TensorRT-RTX 1.6 emulates them, and 1.7 builds them. Torch-TensorRT 2.14 pins 1.6, so pip will warn; "
    "check the pair with `trt-quant doctor --full`"
)


@dataclass(frozen=True)
class Finding:
    """The result of one check. `remedy` is a shell command, where one can fix the problem."""

    subject: str
    status: str
    detail: str
    remedy: str | None = None


def check_libraries() -> Iterator[Finding]:
    yield Finding("trt-quant", OK, installed.version_of("trt-quant") or "not installed as a package")
    yield _check_library("torch", "torch", "pip install trt-quant", PROBLEM)
    yield from _check_front_end()
    for library, (extra, module) in _OPTIONAL.items():
        yield _check_library(library, module, _pip(f"trt-quant[{extra}]"), ABSENT)
    if installed.version_of("torchserve") and not shutil.which("java"):
        yield Finding("java", ABSENT, "TorchServe needs Java 17", _JAVA.get(sys.platform))
    if (found := installed.tensorrt()) and Quirk.INT8_CONVOLUTION in quirks_of(*found):
        yield Finding("INT8 convolutions", ABSENT, _RTX_17, _pip("tensorrt-rtx==1.7.*"))


def _pip(requirement: str) -> str:
    return command_line("pip", "install", requirement)


def _check_front_end() -> Iterator[Finding]:
    present = [name for name in _FRONT_ENDS if installed.version_of(name)]
    install = _pip("trt-quant[rtx]")
    if not present:
        yield Finding("Torch-TensorRT", PROBLEM, "not installed; the extra is 'rtx' or 'tensorrt'", install)
    elif len(present) > 1:
        remedy = f"pip uninstall -y {' '.join(present)} && {install}"
        yield Finding("Torch-TensorRT", PROBLEM, f"{' and '.join(present)} overwrite each other", remedy)
    else:
        for library in (present[0], _FRONT_ENDS[present[0]]):
            yield _check_library(library, None, f"pip install {library}", PROBLEM)


def _check_library(library: str, module: str | None, install: str, if_missing: str) -> Finding:
    if (version := installed.version_of(library)) is None:
        return Finding(library, if_missing, "not installed", install)
    requirements = list(_requirements_on(library))
    if library == "tensorrt-rtx" and version.startswith("1.7."):
        requirements = []  # We recommend it, though Torch-TensorRT 2.14 pins 1.6.
    for owner, requirement in requirements:
        if not requirement.specifier.contains(version, prereleases=True):
            together = ",".join(
                dict.fromkeys(str(other.specifier) for _, other in requirements if other.specifier)
            )
            detail = f"{version}, but {owner} needs {requirement.specifier}"
            return Finding(library, PROBLEM, detail, _pip(library + together))
    try:
        with quiet():
            module and importlib.import_module(module)
    except Exception as error:
        detail = f"{version}, but it fails to import ({first_line(error)})"
        return Finding(library, PROBLEM, detail, f"pip uninstall -y {library} && {install}")
    return Finding(library, OK, version)


def _requirements_on(library: str) -> Iterator[tuple[str, Requirement]]:
    """Yield each requirement on this library, with its owner. For trt-quant, all extras count."""
    for owner in ("trt-quant", *_FRONT_ENDS, *_OPTIONAL):
        extras = (
            ["rtx", "tensorrt", *(extra for extra, _ in _OPTIONAL.values())] if owner == "trt-quant" else [""]
        )
        for line in (metadata.requires(owner) or []) if installed.version_of(owner) else []:
            requirement = Requirement(line)
            applies = requirement.marker is None or any(
                requirement.marker.evaluate({"extra": extra}) for extra in extras
            )
            if applies and canonicalize_name(requirement.name) == library:
                yield owner, requirement


def check_machine() -> Iterator[Finding]:
    try:
        with quiet():
            import torch

            gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    except Exception as error:
        yield Finding("GPU", PROBLEM, f"torch can't tell ({first_line(error)})")
        return
    for gpu in gpus:
        yield Finding("GPU", OK, f"{gpu.name}, sm{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB")
    if not gpus:
        yield _no_gpu(is_cuda_build=torch.version.cuda is not None)
    # In FP16, since TensorRT-RTX has no FP32 matmul for Turing.
    model = torch.nn.Linear(32, 32).half().eval().requires_grad_(False)
    example = torch.linspace(-1, 1, 64).reshape(2, 32).half()
    try:
        compiled = trt_quant.compile(model, [example])
    except Exception as error:
        yield _failure("build", error)
        return
    report = compiled.report
    targets = [f"sm{n}" for n in RTX_ARCHITECTURES] if compiled.engines[0].toolchain.rtx else report.targets
    yield Finding("build", OK, f"{report.tensorrt} built a trial plan; its targets are {', '.join(targets)}")
    yield _try("simulate", compiled.simulate, example, model(example))
    yield _try("run", compiled, example, model(example)) if gpus else Finding("run", ABSENT, "needs a GPU")


def _no_gpu(is_cuda_build: bool) -> Finding:
    if not is_cuda_build:
        where = "; PyPI's build for Windows always is" * (sys.platform == "win32")
        return Finding("GPU", ABSENT, f"torch is built without CUDA{where}", installed.cuda_torch_command())
    if shutil.which("nvidia-smi"):
        return Finding("GPU", ABSENT, "a driver is installed, but torch sees no GPU", "nvidia-smi")
    return Finding("GPU", ABSENT, "no NVIDIA driver")


def _try(subject: str, run: Any, example: Any, expected: Any) -> Finding:
    try:
        agrees = run(example).cpu().allclose(expected, atol=1e-2)
    except Exception as error:
        return _failure(subject, error)
    return Finding(
        subject, OK if agrees else PROBLEM, f"the trial's result is {'right' if agrees else 'wrong'}"
    )


def _failure(subject: str, error: Exception) -> Finding:
    return Finding(
        subject, PROBLEM, getattr(error, "cause", first_line(error)), getattr(error, "remedy", None)
    )
