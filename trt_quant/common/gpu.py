"""Finds the GPU that holds a model, and controls torch's use of it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from trt_quant.errors import TrtQuantError

CPU = torch.device("cpu")


def require_gpu(task: str, remedy: str, where: str | None = None) -> None:
    """Raise unless torch sees a GPU. `task` is what needs one, such as "running an engine"."""
    if not torch.cuda.is_available():
        raise TrtQuantError(f"{task} needs an NVIDIA GPU, and there is none", where=where, remedy=remedy)


def architecture_of(device: torch.device | None = None) -> int:
    """Return a GPU's compute capability, such as 89. The default is the current GPU."""
    major, minor = torch.cuda.get_device_capability(device)
    return major * 10 + minor


def tensors_of(model: Any) -> list[Tensor]:
    """Return the parameters and buffers of a module or an exported program, with the program's constants."""
    if isinstance(model, ExportedProgram):
        return [t for t in (*model.state_dict.values(), *model.constants.values()) if isinstance(t, Tensor)]
    return [*model.parameters(), *model.buffers()]


def device_of(model: Any) -> torch.device | None:
    """Return the first accelerator that holds a tensor of the model, or else the CPU; None if it has none."""
    devices = [tensor.device for tensor in tensors_of(model)]
    return next((device for device in devices if device != CPU), CPU if devices else None)


@contextlib.contextmanager
def offloaded(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Free the tensors' memory for a while, keeping their values on the host.

    It resizes their storages, so each tensor stays the same object, and views and ties survive.
    """
    storages = {storage.data_ptr(): storage for tensor in tensors for storage in _storages(tensor)}
    with contextlib.ExitStack() as restoring:
        for storage in storages.values():
            if storage.resizable() and storage.nbytes():
                kept = torch.UntypedStorage(storage.nbytes(), device="cpu").copy_(storage)
                restoring.callback(storage.copy_, kept)
                restoring.callback(storage.resize_, storage.nbytes())
                storage.resize_(0)
        yield


def _storages(tensor: Any) -> Iterator[torch.UntypedStorage]:
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from _storages(getattr(tensor, name))
    elif tensor.layout == torch.strided:
        yield tensor.untyped_storage()
