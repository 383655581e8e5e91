"""Opens a checkpoint's folder, a Hub name or a ``.pt2`` file."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from trt_quant.errors import TrtQuantError
from trt_quant.quiet import quiet

if TYPE_CHECKING:
    from torch import nn
    from torch.export import ExportedProgram


def is_program(source: str) -> bool:
    return source.lower().endswith(".pt2") and not os.path.isdir(source)


def open_model(
    source: str, *, dtype: str | None = None, revision: str | None = None, allow_pickle: bool = False
) -> nn.Module | ExportedProgram:
    if is_program(source) and (dtype or revision):
        raise TrtQuantError(
            "--dtype and --revision apply to checkpoints only",
            where=source,
            remedy="Leave them out, and export the model in the type that it should have.",
        )
    with quiet():
        if is_program(source):
            from trt_quant.opening.pt2 import load_program

            return load_program(source, allow_pickle)
        import torch

        from trt_quant.checkpoints import from_pretrained

        return from_pretrained(source, dtype=getattr(torch, dtype) if dtype else None, revision=revision)
