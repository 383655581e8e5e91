"""Patches of torch, for what ``torch.export`` and its tracer offer no interface to."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.fx._symbolic_trace import _Patcher
from torch.utils import _pytree as pytree

from trt_quant.common.context import EXCLUSIVE
from trt_quant.signature.structure import flatten_with_keys

_TORCH = torch.__path__[0]
_LAYOUT_FUNCTIONS = re.compile(
    r"contiguous|stride|memory_format|non_overlapping|_view_helper|cache_entry|set_meta"
)

_GRU_CELL = "aten::_thnn_fused_gru_cell"


def is_about_layout(guard: Any) -> bool:
    """Whether a guard that export recorded compares strides, in which a size stands as ``Max(1, size)``.

    An engine has no strides, so such a guard holds for it at every size.
    """
    place = guard.sloc.framework_loc
    is_torchs = getattr(place, "filename", "").startswith(_TORCH)
    return "Max(1, " in str(guard.expr) or (is_torchs and bool(_LAYOUT_FUNCTIONS.search(place.name)))


@contextlib.contextmanager
def only_layout_guards(shape_env: Any) -> Iterator[None]:
    """Raise where traced code branches on a dynamic size. No guard narrows the sizes' ranges.

    Only the call stack tells torch's own questions about strides from such a branch.
    """

    def check(condition: Any, value: Any) -> None:
        codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
        if not any(
            code.co_filename.startswith(_TORCH) and _LAYOUT_FUNCTIONS.search(code.co_name) for code in codes
        ):
            raise RuntimeError(f"the code depends on whether {condition} is {value}")

    with mock.patch.object(shape_env, "_check_frozen", check), shape_env.suppress_guards():
        yield


@contextlib.contextmanager
def on_specialization(shape_env: Any, notify: Callable[[Any, Any], None]) -> Iterator[None]:
    """Call `notify` with a symbol and its value as it becomes a constant, in the model's own call stack.

    Export itself raises only after the whole trace, and does not say which line fixed the size.
    """
    replace = shape_env._set_replacement

    def noting(symbol: Any, value: Any, *rest: Any, **options: Any) -> Any:
        if value.is_number:
            notify(symbol, value)
        return replace(symbol, value, *rest, **options)

    with mock.patch.object(shape_env, "_set_replacement", noting):
        yield


@contextlib.contextmanager
def pretending_to_export() -> Iterator[None]:
    """Make ``torch.compiler.is_exporting`` and ``is_compiling`` true in this thread only."""
    thread = threading.get_ident()

    def patched(original: Callable[[], bool]) -> Callable[[], bool]:
        return lambda: threading.get_ident() == thread or original()

    names = ("is_exporting", "is_compiling")
    patches: Any = {name: patched(getattr(torch.compiler, name)) for name in names}
    with EXCLUSIVE, mock.patch.multiple(torch.compiler, **patches):
        yield


@contextlib.contextmanager
def tracing_no_modules() -> Iterator[None]:
    """Keep this thread's tracers from replacing ``nn.Module``'s ``__call__`` and ``__getattr__``.

    Python then updates each of its thousands of subclasses, which takes longer than tracing a small function.
    """
    thread, original = threading.get_ident(), _Patcher.patch_method

    def patch_method(patcher: _Patcher, owner: type, *rest: Any, **options: Any) -> None:
        if owner is not torch.nn.Module or threading.get_ident() != thread:
            original(patcher, owner, *rest, **options)

    with EXCLUSIVE, mock.patch.object(_Patcher, "patch_method", patch_method):
        yield


@contextlib.contextmanager
def keyed_pytrees() -> Iterator[None]:
    """Give keys, which export needs, to the pytree classes registered without any, such as diffusers'."""
    originals = {kind: node for kind, node in pytree.SUPPORTED_NODES.items() if not node.flatten_with_keys_fn}
    for kind, node in originals.items():
        with_keys = functools.partial(flatten_with_keys, node)
        pytree.SUPPORTED_NODES[kind] = node._replace(flatten_with_keys_fn=with_keys)
    try:
        yield
    finally:
        pytree.SUPPORTED_NODES.update(originals)


def _gru_cell_shapes(
    input_gates: Tensor, hidden_gates: Tensor, hidden: Tensor, *biases: Any
) -> tuple[Tensor, Tensor]:
    """Return the next state, and the kernel's workspace."""
    return hidden.new_empty(hidden.shape), hidden.new_empty(hidden.shape[0], 5 * hidden.shape[1])


# A public registration, not a patch, so it stays. torch has no fake kernel for this CUDA operator.
if not torch._C._dispatch_has_kernel_for_dispatch_key(_GRU_CELL, "Meta"):
    torch.library.register_fake(_GRU_CELL, _gru_cell_shapes)


def is_preparing_qat() -> bool:
    """Whether ``prepare_qat_pt2e`` is on the call stack.

    torchao does not tell the quantizer, and a user who forgot an option would train with no rounding.
    """
    return any(frame.f_code.co_name == "prepare_qat_pt2e" for frame, _ in traceback.walk_stack(None))
