"""Models quantized by NVIDIA's ModelOpt."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from trt_quant.common.quiet import quiet
from trt_quant.detection.source import Source
from trt_quant.errors import TrtQuantError
from trt_quant.upstream.modelopt_patches import eager_numbers

if TYPE_CHECKING:
    from trt_quant.ir.graph import Graph

_PACKAGE = "modelopt.torch.quantization"


class ModelOpt(Source):
    name = "modelopt"

    def owns_model(self, model: nn.Module) -> bool:
        by_name = any(_is_named_like_a_quantizer(module) for module in model.modules())
        # With no such class and no ModelOpt loaded there is nothing to find, and loading it takes seconds.
        if not _is_installed() or (not by_name and sys.modules.get(_PACKAGE) is None):
            return by_name
        return bool(_load_utilities().is_quantized(model))

    def owns_operator(self, name: str) -> bool:
        return name in ("tensorrt.quantize_op", "tensorrt.dynamic_block_quantize_op")

    @contextlib.contextmanager
    def exporting(self, model: nn.Module) -> Iterator[None]:
        utilities = _load_utilities()
        from trt_quant.detection.modelopt.compressed import replace_compressed_weights

        for path, quantizer in _quantizers(model):
            _check_quantizer(path, quantizer)
        replace_compressed_weights(model)
        with utilities.export_torch_mode(), eager_numbers():
            yield

    def verifying(self) -> contextlib.AbstractContextManager[None]:
        return eager_numbers()

    def lower(self, graph: Graph) -> None:
        from trt_quant.detection.modelopt.operators import lower_operators

        lower_operators(graph)

    def enabled_quantizers(self, model: nn.Module) -> list[str]:
        # An NVFP4 Conv3d quantizes its input itself, and only reads the amax of its quantizer.
        read_only = [
            module.input_quantizer
            for module in model.modules()
            if isinstance(module, nn.Conv3d)
            and getattr(getattr(module, "input_quantizer", None), "num_bits", None) == (2, 1)
        ]
        return [
            path
            for path, quantizer in _quantizers(model)
            if quantizer.is_enabled and quantizer._if_quant and quantizer not in read_only
        ]

    def run_for_verification(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
        if not str(function).startswith("tensorrt.dynamic_block_quantize_op"):
            return NotImplemented
        from trt_quant.detection.modelopt.compressed import block_quantize_on_cpu

        # Also for a model on CUDA, where ModelOpt would need nvcc to compile its MX kernel.
        on_cpu: Any = [item.cpu() if isinstance(item, Tensor) else item for item in args[:7]]
        return block_quantize_on_cpu(*on_cpu).to(args[0].device)


def _is_named_like_a_quantizer(module: nn.Module) -> bool:
    return any(
        cls.__name__ == "TensorQuantizer" or cls.__module__.startswith(_PACKAGE)
        for cls in type(module).__mro__
    )


def _is_installed() -> bool:
    try:
        return importlib.util.find_spec("modelopt") is not None
    except ImportError:
        return False
    except ValueError:
        return True


def _load_utilities() -> Any:
    if not _is_installed():
        raise TrtQuantError(
            "the model was quantized by ModelOpt, which is not installed",
            remedy="Install it: pip install nvidia-modelopt, or trt-quant's extra 'modelopt'.",
        )
    try:
        with quiet():
            return importlib.import_module(f"{_PACKAGE}.utils")
    except Exception as error:
        raise TrtQuantError(
            f"ModelOpt is installed but broken: importing it raises {type(error).__name__}: {error}",
            remedy="Mend it, for example with pip install --force-reinstall nvidia-modelopt.",
        ) from error


def _quantizers(model: nn.Module) -> list[tuple[str, Any]]:
    quantizer_class = importlib.import_module(f"{_PACKAGE}.nn").TensorQuantizer
    return [(path, module) for path, module in model.named_modules() if isinstance(module, quantizer_class)]


def _check_quantizer(path: str, quantizer: Any) -> None:
    """Refuse a quantizer that export would fail on, or would leave out of the graph."""
    if quantizer.is_enabled and quantizer._if_calib and not quantizer._dynamic:
        raise TrtQuantError(
            "the quantizer is still calibrating",
            where=path,
            remedy="Let mtq.quantize() finish, or call load_calib_amax() and disable_calib().",
        )
    unsupported = None
    if quantizer.rotate_is_enabled:
        unsupported = "a Hadamard rotation"
    elif quantizer.is_enabled and quantizer.backend is not None:
        unsupported = f"the custom back end {quantizer.backend!r}"
    elif quantizer.is_enabled and (getattr(quantizer, "_lsq", False) or quantizer.is_nvfp4_static):
        unsupported = "NVFP4 with searched or learnt block scales, which only a Triton kernel computes,"
    if unsupported:
        raise TrtQuantError(
            f"{unsupported} can't be compiled",
            where=path,
            remedy="Quantize with a preset in the support table, such as NVFP4_DEFAULT_CFG.",
        )
