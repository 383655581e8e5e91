"""What `compile` and `load` return."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from trt_quant.errors import TrtQuantError
from trt_quant.generation import DESCRIPTION
from trt_quant.generation.calling import Caller
from trt_quant.report import Report
from trt_quant.runtime.engine import Engine
from trt_quant.runtime.program import Program, RunEngine
from trt_quant.runtime.signature import Signature


class CompiledModule(nn.Module):
    """A model as TensorRT engines. Call it on a GPU, or `simulate` it anywhere."""

    def __init__(self, program: Program, signature: Signature, report: Report) -> None:
        super().__init__()
        self._program = program
        self._signature = signature
        self.report = report
        # Named blobs that travel in the file, such as a tokenizer's.
        self._attachments: dict[str, bytes] = {}
        # After `load`, the versions that compiled the model.
        self._libraries: dict[str, str] | None = None
        # Made from the attachments, on first use.
        self._tokenizer: Any = None
        self.eval()

    @property
    def engines(self) -> list[Engine]:
        return self._program.engines

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run the plans. Inputs are moved to the GPU, and the results stay there."""
        return self._call(args, kwargs, simulate=False)

    def simulate(self, *args: Any, **kwargs: Any) -> Any:
        """Evaluate the networks that the plans were built from, layer by layer on the CPU."""
        return self._call(args, kwargs, simulate=True)

    def generate(
        self,
        prompts: Any = None,
        max_new_tokens: int | None = None,
        *,
        simulate: bool = False,
        chat: bool = False,
        **options: Any,
    ) -> Any:
        """Continue prompts, with a model from `compile_language_model`.

        Args:
            prompts: A text or a list of texts, for which the continuations come back. Or token ids, for
                which a tensor of the prompts and their continuations comes back, as in transformers.
            max_new_tokens: The default is 64, within the compiled length.
            simulate: Evaluate the network on the CPU, instead of running the plan.
            chat: Put each text into the tokenizer's chat template, as a user's message.
            options: Those of transformers' ``generate`` for sampling, beams and stopping.
        """
        from trt_quant.generation.generating import generate

        return generate(self, prompts, simulate, chat, {**options, "max_new_tokens": max_new_tokens})

    def save(self, path: str | os.PathLike[str], simulator: bool = False) -> None:
        """Write one file for `trt_quant.load`. An earlier file is replaced whole, or not at all.

        Args:
            simulator: Also keep the networks and their weights, so that `simulate` works after loading.
        """
        from trt_quant.saving.writing import save

        save(self, path, simulator)

    def to_torch_tensorrt(self) -> fx.GraphModule:
        """The same engines as a stock module on the current GPU, for ``torch_tensorrt.save`` and its like.

        It takes the arguments in the order they were compiled in, and does not check them.
        """
        device = self._choose_gpu(())
        from trt_quant.upstream.running import as_stock_module

        return as_stock_module(self._program, self._signature, device, lambda engine: engine._load(device))

    @property
    def _has_cache(self) -> bool:
        return DESCRIPTION in self._attachments

    def _call(self, args: Sequence[Any], kwargs: Mapping[str, Any], simulate: bool) -> Any:
        call = Caller(self).call if self._has_cache else self._call_program
        return call(args, kwargs, simulate)

    def _call_program(self, args: Sequence[Any], kwargs: Mapping[str, Any], simulate: bool) -> Any:
        inputs = self._signature.flatten(args, kwargs)
        if simulate:
            return self._run(inputs, Engine._simulate, torch.device("cpu"))
        return self._run(inputs, Engine._run, self._choose_gpu(inputs))

    def _choose_gpu(self, inputs: Sequence[Any]) -> torch.device:
        if not torch.cuda.is_available():
            for engine in self.engines:
                engine._check_tensorrt()
            raise TrtQuantError(
                "running an engine needs an NVIDIA GPU, and there is none",
                remedy="Call simulate() with the same arguments to evaluate its network on the CPU.",
            )
        on_gpu = (value.device for value in inputs if isinstance(value, Tensor) and value.is_cuda)
        return next(on_gpu, torch.device("cuda", torch.cuda.current_device()))

    def _run(self, inputs: Sequence[Any], run_engine: RunEngine, device: torch.device) -> Any:
        moved = (value.detach().to(device) if isinstance(value, Tensor) else value for value in inputs)
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            return self._signature.unflatten(self._program.run(run_engine, device, *moved))

    def extra_repr(self) -> str:
        return f"engines={len(self.engines)}, targets={self.report.targets}"
