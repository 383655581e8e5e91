"""Stops transformers' and diffusers' own ``save_pretrained``, which can't store packed weights."""

from __future__ import annotations

import sys
import traceback

from trt_quant.errors import TrtQuantError

_SAVERS = ("transformers.modeling_utils", "diffusers.models.modeling_utils")


def refuse_foreign_saving(path: str) -> None:
    """Raise if one of them is asking for the state dict, since it would write what nothing reads back.

    Our models override that method. A model that was later given a quantized part does not, and the part has
    no link to it, so only the call stack tells.
    """
    for frame, _ in traceback.walk_stack(sys._getframe(2)):
        module = frame.f_globals.get("__name__", "")
        if module in _SAVERS and frame.f_code.co_name == "save_pretrained":
            raise TrtQuantError(
                f"the save_pretrained of {module.partition('.')[0]} can't store a packed weight",
                where=path,
                remedy="Call trt_quant.checkpoints.writing.save_checkpoint(model, folder).",
            )
        if not module.startswith("torch."):
            return
