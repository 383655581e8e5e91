"""Detects where a model's code specializes a dynamic dimension to a constant."""

from __future__ import annotations

import contextlib
import os
import traceback
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from trt_quant.compiler.export.examples import Examples
from trt_quant.errors import ExportError
from trt_quant.signature.structure import flatten_with_paths
from trt_quant.upstream.torch_patches import on_specialization

_NOT_THE_MODELS = (os.path.dirname(torch.__file__) + os.sep, __file__.rpartition("compiler")[0], "<")


class FixedSizes:
    """Watches the export of a borrowed model. `error` describes the first specialized dimension, if any.

    A size from an `Input` must vary, so there export stops at once. One from `dynamic_shapes` may be
    ``Dim.AUTO``, so there the error only replaces export's own.
    """

    def __init__(
        self, model: nn.Module, examples: Examples, positional: Sequence[str], contexts: contextlib.ExitStack
    ) -> None:
        self.error: ExportError | None = None
        self._contexts = contexts
        self._positional = positional
        self.must_vary = any(spec and spec.dynamic_axes for spec in examples.specs)
        # Export skips the hooks of a graph, and any hook there would look like the user's.
        if examples.dynamic_shapes is not None and not isinstance(model, torch.fx.GraphModule):
            model.register_forward_pre_hook(self._watch, prepend=True, with_kwargs=True)

    def _watch(self, model: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        places: dict[Any, tuple[str, int]] = {}
        shape_env: Any = None
        for path, leaf in flatten_with_paths({**dict(zip(self._positional, args, strict=False)), **kwargs}):
            for axis, size in enumerate(getattr(leaf, "shape", ())):
                if isinstance(size, torch.SymInt):
                    places.setdefault(size.node.expr, (path[0].key + pytree.keystr(path[1:]), axis))  # type: ignore[attr-defined]
                    shape_env = size.node.shape_env

        def note(symbol: Any, value: Any) -> None:
            if symbol in places and self.error is None:
                self.error = _describe(*places[symbol], value)
                if self.must_vary:
                    raise self.error

        if shape_env is not None:
            self._contexts.enter_context(on_specialization(shape_env, note))


def _describe(name: str, axis: int, size: Any) -> ExportError:
    frames = [frame for frame in traceback.extract_stack() if not frame.filename.startswith(_NOT_THE_MODELS)]
    place = (
        f" ({os.path.basename(frames[-1].filename)}, line {frames[-1].lineno}: {frames[-1].line})"
        if frames
        else ""
    )
    return ExportError(
        f"dimension {axis} can't vary, because the model's code needs it to be {size}{place}",
        where=f"input {name!r}",
        remedy="Give it one size, or turn on the model's own option for other sizes, such as "
        "interpolate_pos_encoding in transformers or dynamic_img_size in timm.",
    )
