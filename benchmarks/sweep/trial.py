"""Quantizes, compiles and verifies one case, and says how that went."""

import dataclasses
import enum
import traceback
import warnings

import torch
from torch.export import Dim
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

import trt_quant
from benchmarks.sweep.models import BATCH, build

MAX_BATCH = 4


class Outcome(enum.StrEnum):
    """What became of a case, the best first."""

    ONE_ENGINE = "one engine"
    BOTH_READ = "transformers reads it too"
    ONLY_WE_READ = "only trt_quant reads it"
    QUANTIZES = "quantizes"
    FIXED_CACHE = "generates, with a fixed cache"
    GROWING_CACHE = "generates, with a growing cache"
    PARTLY_IN_PYTORCH = "partly in PyTorch"
    REFUSED = "refused"
    FAILS_VERIFY = "fails verify"
    SILENTLY_OURS = "only trt_quant reads it, unannounced"
    CHANGES_THE_MODEL = "far from the float model"
    WE_MISREAD = "trt_quant misreads it"
    THEY_MISREAD = "transformers misreads it"
    WRONG = "wrong"
    CRASHED = "crashed"
    OUT_OF_TIME = "out of time"
    NOT_EXPORTABLE = "torch.export fails"
    THEY_CANT_GENERATE = "transformers can't generate"
    NO_MODEL = "no small model"


PASSED = tuple(Outcome)[: list(Outcome).index(Outcome.PARTLY_IN_PYTORCH)]
NOT_COUNTED = (Outcome.NOT_EXPORTABLE, Outcome.THEY_CANT_GENERATE, Outcome.NO_MODEL)


@dataclasses.dataclass(frozen=True)
class Result:
    case: str
    outcome: str
    detail: str = ""
    seconds: float = 0.0
    check: str = "engine"


class _FasterHalves(TorchFunctionMode):
    """Computes the model's FP16 layers in FP32 and rounds once, as torch's much slower CPU kernels do."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if (
            function not in (torch.conv2d, torch.nn.functional.linear)
            or not args
            or args[0].dtype != torch.float16
        ):
            return function(*args, **kwargs or {})
        args, kwargs = pytree.tree_map_only(torch.Tensor, torch.Tensor.float, (args, kwargs or {}))
        return function(*args, **kwargs).half()


def run_case(case, target):
    """Try the case in FP16, or in FP32 if it does not run or export in FP16."""
    with warnings.catch_warnings(action="ignore"):
        for dtype in (torch.float16, torch.float32):
            if (result := _run(case, dtype, target)).outcome not in NOT_COUNTED:
                break
    return result


def _run(case, dtype, target):
    try:
        model, inputs = _in_type(*build(case), dtype)
    except Exception as error:
        return Result(case, Outcome.NO_MODEL, describe(error))
    try:
        return Result(case, *_compile_and_verify(model, inputs, target))
    except trt_quant.TrtQuantError as error:
        return Result(
            case, Outcome.REFUSED if _exports(model, inputs) else Outcome.NOT_EXPORTABLE, str(error)[:600]
        )
    except Exception:
        return Result(case, Outcome.CRASHED, traceback.format_exc()[-1500:])


def _in_type(model, inputs, dtype):
    inputs = pytree.tree_map(lambda value: value.to(dtype) if value.is_floating_point() else value, inputs)
    with _FasterHalves():
        result = model.to(dtype)(**inputs)
    if not pytree.tree_leaves(result)[0].isfinite().all():
        raise OverflowError("the model's own result is not finite")
    return model, inputs


def _compile_and_verify(model, inputs, target):
    quantized = trt_quant.quantize(model, "int8")
    specs = {
        name: trt_quant.Input(
            min_shape=(1, *value.shape[1:]),
            opt_shape=(BATCH, *value.shape[1:]),
            max_shape=(MAX_BATCH, *value.shape[1:]),
            dtype=value.dtype,
        )
        for name, value in inputs.items()
    }
    compiled = trt_quant.compile(quantized, kwarg_inputs=specs, target=target, cache_built_engines=False)
    with _FasterHalves():
        verification = trt_quant.verify(quantized, compiled, kwarg_inputs=inputs)
    if not verification.passed:
        return Outcome.FAILS_VERIFY, str(verification.failures[:2])
    if len(compiled.engines) != 1 or compiled.report.fallbacks:
        reasons = dict.fromkeys(f"{one.operator}: {one.reason}" for one in compiled.report.fallbacks)
        return Outcome.PARTLY_IN_PYTORCH, "; ".join(reasons)[:600]
    return Outcome.ONE_ENGINE, ""


def _exports(model, inputs):
    """Whether ``torch.export`` itself takes the float model, with a varying batch."""
    try:
        torch.export.export(model, (), inputs, dynamic_shapes={name: {0: Dim.DYNAMIC} for name in inputs})
    except Exception:
        return False
    return True


def describe(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
