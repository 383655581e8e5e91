"""Which format a file's suffix promises. It does not import torch."""

from __future__ import annotations

import os

from trt_quant.common.files import FilePath, as_path
from trt_quant.common.quiet import warn
from trt_quant.errors import TrtQuantError

PLANS, PROGRAM = (".engine", ".plan"), ".pt2"

_PROMISES = {
    **dict.fromkeys((*PLANS, ".trt"), "a bare TensorRT plan"),
    **dict.fromkeys((PROGRAM, ".ep"), "an exported program"),
    **dict.fromkeys((".ts", ".jit", ".torchscript"), "TorchScript"),
    **dict.fromkeys((".pt", ".pth", ".ckpt", ".pkl"), "a pickle"),
    ".pte": "an ExecuTorch program",
    ".onnx": "ONNX",
    ".safetensors": "safetensors",
    ".gguf": "GGUF",
}


def export_suffix(path: FilePath) -> str:
    if (suffix := as_path(path).suffix.lower()) not in (*PLANS, PROGRAM):
        raise TrtQuantError(
            "its suffix names no format that can be exported",
            where=os.fspath(path),
            remedy="End it in .engine or .plan for the bare plan, or in .pt2 for Torch-TensorRT.",
        )
    return suffix


def description_path(plan: FilePath) -> str:
    """The suffix is added, not replaced, since ``model.json`` may well be another file."""
    return f"{os.fspath(plan)}.json"


def warn_of_suffix(path: FilePath) -> None:
    if promise := _PROMISES.get(as_path(path).suffix.lower()):
        warn(
            f"{os.fspath(path)}: its suffix promises {promise}, but only trt_quant.load reads this file. "
            "Name it .trtq. For a bare plan or a .pt2 file, use export() or `trt-quant export`."
        )
