"""`CompiledModule`, which `compile` returns, and `load`, which reads one from a file."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx, nn

from trt_quant.common.files import FilePath
from trt_quant.errors import TrtQuantError
from trt_quant.generation.runner import LanguageModelRunner, entry_point
from trt_quant.report import Report
from trt_quant.runtime.artifact import Artifact
from trt_quant.runtime.engine import Engine
from trt_quant.runtime.memory import with_memory
from trt_quant.runtime.program import Program
from trt_quant.runtime.stock import as_stock_module
from trt_quant.saving.export import export
from trt_quant.saving.formats import warn_of_suffix
from trt_quant.saving.lora import layer_names_of, with_adapter
from trt_quant.saving.reading import read_artifact
from trt_quant.saving.values import torch_constant
from trt_quant.saving.writing import save
from trt_quant.signature.metadata import METADATA, ModelMetadata
from trt_quant.signature.signature import TensorSpec


class CompiledModule(nn.Module):
    """A model as TensorRT engines. Call it on a GPU, or `simulate` it anywhere.

    It can stand in for the model: it has its `config`, its `dtype`, and its plain numbers and flags.

    Attributes:
        simulates: If set, calling it simulates, so that a pipeline around it runs with no GPU.
    """

    simulates = False

    def __init__(self, artifact: Artifact, config: Any = None) -> None:
        super().__init__()
        self._use(with_memory(artifact))
        try:
            self._metadata = (
                ModelMetadata.decode(artifact.attachments[METADATA])
                if METADATA in artifact.attachments
                else ModelMetadata()
            )
        except (ValueError, TypeError, KeyError) as error:
            raise artifact.damaged(METADATA) from error
        if config is not None:
            vars(self)["config"] = config
        self.eval()

    def _use(self, artifact: Artifact) -> None:
        self._artifact, self._entry_point = artifact, entry_point(artifact)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Earlier releases pickled the metadata under another name, or had none.
        state.setdefault("_metadata", state.pop("_likeness", None) or ModelMetadata())
        super().__setstate__(state)
        self._use(with_memory(self._artifact))

    def __getattr__(self, name: str) -> Any:
        # There is none before __init__ or __setstate__ has run.
        metadata = vars(self).get("_metadata") or ModelMetadata()
        if name == "config" and metadata.config is not None:
            return vars(self).setdefault(name, metadata.build_config())
        if name in metadata.attributes and name not in self._modules:
            return metadata.attribute(name)
        return super().__getattr__(name)

    @property
    def dtype(self) -> torch.dtype:
        """The model's float type, unless it takes floats only in another. ``half()`` changes nothing."""
        types = (spec.dtype for spec in self._entry_point.signature.inputs if isinstance(spec, TensorSpec))
        taken = [dtype for dtype in types if dtype.is_floating_point]
        own = torch_constant(self._metadata.dtype, torch.dtype)
        return own if own in taken or not taken else taken[0]

    @property
    def device(self) -> torch.device:
        """Where its results are: the current GPU, or the CPU if there is none or it `simulates`."""
        if self.simulates or not torch.cuda.is_available():
            return torch.device("cpu")
        return torch.device("cuda", torch.cuda.current_device())

    def cache_context(self, *args: Any, **kwargs: Any) -> contextlib.AbstractContextManager[None]:
        """diffusers' pipelines enter this around each call of a transformer. An engine has no such cache."""
        return contextlib.nullcontext()

    @property
    def report(self) -> Report:
        return self._artifact.report

    @report.setter
    def report(self, report: Report) -> None:
        self._artifact = self._artifact.replace(report=report)

    @property
    def engines(self) -> list[Engine]:
        return self._artifact.engines

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run the plans. Inputs are moved to the GPU, and the results stay there."""
        return self._call(args, kwargs, self.simulates)

    def simulate(self, *args: Any, **kwargs: Any) -> Any:
        """Evaluate the networks that the plans were built from, layer by layer on the CPU."""
        return self._call(args, kwargs, simulate=True)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], simulate: bool) -> Any:
        entry, as_tuple = self._entry_point, False
        if not isinstance(entry, LanguageModelRunner):
            args, kwargs, as_tuple = self._metadata.adapt(entry.signature, args, kwargs)
        result = entry.call(args, kwargs, simulate)
        if as_tuple and isinstance(result, Mapping):
            return tuple(value for value in result.values() if value is not None)
        return result

    def load_lora(self, source: str | os.PathLike[str], scale: float = 1.0) -> None:
        """Replace the adapter, with no rebuild. The model must have been compiled with `lora_rank`.

        Args:
            source: A folder or Hub name of PEFT's, or a ``.safetensors`` file of diffusers' or Kohya's.
            scale: Multiplies what the adapter adds.
        """
        from trt_quant.checkpoints.lora import read_adapter

        if isinstance(scale, bool) or not isinstance(scale, int | float):
            raise TrtQuantError(f"`scale` is {scale!r:.40}", remedy="Pass a number.")
        # Of the configs that are kept, only transformers' have a type.
        config = self._metadata.config
        of_diffusers = self._metadata.build_config() if config and "model_type" not in config else None
        adapter = read_adapter(source, layer_names_of(self._artifact), scale, of_diffusers)
        self._use(with_adapter(self._artifact, adapter, os.fspath(source)))

    def unload_lora(self) -> None:
        """Turn the adapter off, so that the engine computes the base model."""
        self._use(with_adapter(self._artifact, {}, ""))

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
            prompts: A text, a conversation as a list of messages, or a list of those, for which the
                continuations come back. Or token ids, for which a tensor of the prompts and their
                continuations comes back, as in transformers.
            max_new_tokens: The default is 64, within the compiled length.
            simulate: Evaluate the network on the CPU, instead of running the plan.
            chat: Put each text into the tokenizer's chat template, as a user's message.
            options: Those of transformers' ``generate`` for sampling, beams and stopping, and `images`.
        """
        from trt_quant.generation.generate import generate

        runner = (
            self._entry_point
            if isinstance(self._entry_point, LanguageModelRunner)
            else LanguageModelRunner(self._artifact)
        )
        return generate(
            runner, prompts, simulate or self.simulates, chat, {**options, "max_new_tokens": max_new_tokens}
        )

    def save(self, path: str | os.PathLike[str], simulator: bool = False) -> None:
        """Write one file for `trt_quant.load`. An earlier file is replaced whole, or not at all.

        Args:
            simulator: Also keep the networks and their weights, so that `simulate` works after loading.
        """
        from trt_quant.verification.expected import with_expected_results

        artifact = with_expected_results(self._artifact)
        # Kept, so that another save need not simulate again.
        self._artifact = self._artifact.attach(artifact.attachments)
        save(artifact, path, simulator)
        warn_of_suffix(path)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the model for another runtime. If that fails, any earlier file is unchanged.

        Args:
            path: With the suffix ``.engine`` or ``.plan``, the bare TensorRT plan, whose tensors a JSON file
                beside it describes. The model must be one plan. With ``.pt2``, what ``torch_tensorrt.load``
                reads, which takes a GPU to write.
        """
        export(self._artifact, path, _on_torch_tensorrt)

    def to_torch_tensorrt(self) -> fx.GraphModule:
        """Return the engines as a Torch-TensorRT module on the current GPU, for that library's tools.

        It takes the arguments in the order they were compiled in, and does not check them.
        """
        return _on_torch_tensorrt(self._artifact.main)

    def extra_repr(self) -> str:
        return f"engines={len(self.engines)}, targets={self.report.targets}"


def _on_torch_tensorrt(program: Program) -> fx.GraphModule:
    device = program.choose_gpu()

    def load(engine: Engine) -> nn.Module:
        runtime: Any = engine.load(device)
        if len(engine.all_profiles) > 1:  # It would stay in the first.
            runtime.set_optimization_profile("auto")
        return runtime

    return as_stock_module(program, device, load)


def load(path: FilePath) -> CompiledModule:
    """Load what `CompiledModule.save` wrote, checking every part against its checksum.

    It runs no pickle and needs no GPU. TensorRT is imported only when a plan is first run.
    """
    return CompiledModule(read_artifact(path))


def artifact_of(compiled: CompiledModule) -> Artifact:
    """Return the data behind the module. This is for trt_quant's own layers, and not a public interface."""
    return compiled._artifact
