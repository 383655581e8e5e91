"""Keeps a size dynamic through ``int(size)`` or ``torch.as_tensor(size)``."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

_SYMBOLIC = (torch.SymInt, torch.SymFloat)


@contextlib.contextmanager
def keeping_sizes_symbolic(model: nn.Module) -> Iterator[None]:
    """Python's ``int`` can't return a symbol, so the files that define the model's classes get another."""
    names = {kind.__module__ for module in model.modules() for kind in type(module).__mro__}
    own = (name for name in names if name.partition(".")[0] not in ("torch", "builtins", "trt_quant"))
    with contextlib.ExitStack() as patches, _TensorsOfSizes():
        for source in filter(None, map(sys.modules.get, own)):
            if "int" not in vars(source) and _can_replace_int(source):
                patches.enter_context(mock.patch.object(source, "int", _Int, create=True))
        yield


class _LikeInt(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, int)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        is_size = len(args) == 1 and isinstance(args[0], _SYMBOLIC)
        return torch.sym_int(args[0]) if is_size else int(*args, **kwargs)


class _Int(int, metaclass=_LikeInt):
    pass


@functools.cache
def _can_replace_int(source: ModuleType) -> bool:
    """Whether the file calls ``int``, and has no use of it like ``type(x) is int``, which would change."""
    try:
        nodes = list(ast.walk(ast.parse(inspect.getsource(source))))
    except (OSError, TypeError, SyntaxError):
        return False
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    types = [getattr(node, field, None) for node in nodes for field in ("annotation", "returns")]
    types += [call.args[-1] for call in calls if getattr(call.func, "id", "") == "isinstance"]
    called = {call.func for call in calls}
    harmless = called | {part for one in types if one for part in ast.walk(one)}
    uses = {node for node in nodes if isinstance(node, ast.Name) and node.id == "int"}
    return uses <= harmless and not uses.isdisjoint(called)


class _TensorsOfSizes(TorchFunctionMode):
    """Sends sizes to ``torch.tensor``, which alone among its kind export traces without fixing them."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_method = function is Tensor.new_tensor
        if (is_method or function is torch.as_tensor) and len(args) == 1 + is_method:
            data = list(args[-1]) if isinstance(args[-1], torch.Size) else args[-1]
            if any(isinstance(leaf, _SYMBOLIC) for leaf in pytree.tree_leaves(data)):
                like = {"dtype": args[0].dtype, "device": args[0].device} if is_method else {}
                given = {name: value for name, value in kwargs.items() if value is not None}
                return torch._refs.tensor(data, **(like | given))
        return function(*args, **kwargs)
