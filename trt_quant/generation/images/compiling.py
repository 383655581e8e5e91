"""Compiles a vision tower as stages, and says what the step must take for a prompt with images."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from trt_quant.common.quiet import quiet
from trt_quant.common.text import first_line
from trt_quant.compiler.export.shapes import ASSUMED
from trt_quant.data.image_prompts import is_whole
from trt_quant.errors import EngineBuildError, ExportError, TrtQuantError
from trt_quant.generation.images import processors, trials
from trt_quant.generation.images.host import WEIGHTS, Host, pack_host
from trt_quant.generation.images.shapes import Sample, input_ranges, with_few_tiles
from trt_quant.generation.images.stages import Stage, StageModule
from trt_quant.generation.images.tracing import NoStage, Trace, multiplies, trace
from trt_quant.generation.inspection import runnable
from trt_quant.generation.preprocessors import pack_processor
from trt_quant.generation.steps import without_peft
from trt_quant.report.layer import Omission
from trt_quant.runtime.artifact import Artifact
from trt_quant.signature.inputs import Input
from trt_quant.signature.shapes import Range

# With more, attention is left to the host, and each linear layer would be an engine.
_MOST_STAGES = 16
# The host has no input quantizers, and a GPU rounds differently.
_CLOSE = 0.05
_TEXT = ("input_ids", "attention_mask")

Inputs = dict[str, Input]
Compile = Callable[[nn.Module, Inputs], Artifact]


class Tower(NamedTuple):
    """The compiled stages by their programs' names, and what goes with them.

    Attributes:
        tokens: A trial's values of the `IMAGE_INPUTS` that the step needs.
        block: The most tokens that must be in one chunk.
        host_layers: The layers that are in no stage, such as a convolution over an image of any size.
        description: Fields for the `LanguageModel`.
    """

    programs: dict[str, Artifact]
    tokens: dict[str, Any]
    block: int
    description: dict[str, Any]
    attachments: dict[str, bytes]
    host_layers: list[str]

    def left_out(self, omissions: Sequence[Omission]) -> list[Omission]:
        """Correct a report's list: the weights that the host holds are in no engine, and yet are used."""
        held = [f"{name}." for name in safetensors.torch.load(self.attachments[WEIGHTS])]
        unused = (one for one in omissions if one.kind == "unused_weights")
        used = [one for one in unused if any(name.startswith(f"{one.name}.") for name in held)]
        detail = "PyTorch computes it on the host, and its work is not counted"
        on_host = [Omission(path, "torch_multiply_adds", 0.0, detail) for path in self.host_layers]
        return [one for one in omissions if one not in used] + on_host

    def step_inputs(self, batch: Range, new: Range) -> dict[str, Any]:
        return pytree.tree_map(
            lambda one: Input.of_ranges((batch, new, *one.shape[2:]), one.dtype), self.tokens
        )


class TowerCompiler:
    """Finds the model's processor when it is made.

    Attributes:
        processor: The whole processor, or an image processor, or None.
        usual_length: The tokens in a short question about one photograph; 0 if that is not known.
    """

    def __init__(self, model: Any, given: Any) -> None:
        self.processor, self.usual_length = None, 0
        for processor in processors.candidates_for(model, given):
            try:
                with quiet():
                    self.usual_length = (
                        is_whole(processor) and trials.usual_prompt(processor)["input_ids"].numel()
                    )
            except TrtQuantError:
                if given is not None:
                    raise
                continue
            self.processor = processor
            break

    def compile(self, model: Any, max_batch: int, max_length: int, compile_stage: Compile) -> Tower:
        """If it can't take images, raise an error with the reason, of which `is_beyond_us` holds."""
        base, description = without_peft(model), dict[str, Any]()
        with _refusing():
            if is_whole(self.processor):
                attachments = processors.pack_whole(self.processor)
                # The stored processor is the one that will be used.
                prompts = trials.trial_prompts(processors.unpack_whole(attachments), max_length)
            else:
                attachments = pack_processor(self.processor)
                with runnable(model):
                    prompts, description["image_length"] = trials.prompts_without_processor(base)
                description["image_token"] = base.config.image_token_id
        excluded, built = set[str](), dict[str, Artifact]()
        while True:
            try:
                with _refusing(), runnable(model):
                    traces = _traces_of(base, prompts, excluded)
                stages = _stages_of(traces, max_length, max_batch)
                programs = [_compiled(model, *one, built, compile_stage) for one in stages]
                break
            except NoStage as refused:
                excluded.update(refused.args)
        named = {f"vision_{index}": stage for index, (stage, _) in enumerate(stages)}
        with _refusing():
            on_host = set().union(*(one.on_host for one in traces))
            attachments |= pack_host(base, named, on_host, set().union(*(one.read_weights for one in traces)))
            _check_host(Host(attachments), prompts[0], traces[0])
        names = dict.fromkeys(name for prompt in prompts for name in prompt if name not in _TEXT)
        of_text = traces[0].tokens["sees_ahead"][~traces[0].tokens["is_image"]]
        return Tower(
            dict(zip(named, programs, strict=True)),
            _needed(traces),
            _longest_block(traces, max_length),
            description | {"image_inputs": tuple(names), "needs_images": bool(of_text.any())},
            attachments,
            [path for path, module in base.named_modules() if path in on_host and multiplies(module)],
        )


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        with quiet() as messages, torch.random.fork_rng(devices=[]):
            try:
                yield
            finally:
                messages.clear()  # They are about prompts of our own.
    except (ExportError, NoStage):
        raise
    except Exception as error:  # A model's code may raise anything.
        raise ExportError(
            f"its code fails on an image ({type(error).__name__}: {first_line(error)})"
        ) from error


def _traces_of(model: Any, prompts: Sequence[Mapping[str, Any]], excluded: set[str]) -> list[Trace]:
    """Only the first prompt must work. A model's own code may fail on an image of one token, or on two."""
    traces = [trace(model, prompts[0], excluded)]
    for prompt in prompts[1:]:
        with contextlib.suppress(RuntimeError, ValueError, IndexError):
            traces.append(trace(model, prompt, excluded))
    # A later prompt may have shown that a stage of an earlier one is none.
    used = {call.module for one in traces for run in one.runs for call in run.stage.calls}
    if used & excluded:
        raise NoStage
    return traces


def _stages_of(traces: Sequence[Trace], max_length: int, max_batch: int) -> list[tuple[Stage, Inputs]]:
    """Return each stage with its inputs. Raise `NoStage` for the modules that no one engine can stand for."""
    stages: dict[str, Stage] = {}
    samples: dict[str, list[Sample]] = {}
    for runs, tokens, *_ in traces:
        pieces: dict[str, list[dict[str, Tensor]]] = {}
        for stage, inputs, _ in runs:
            known = stages.setdefault(path := stage.calls[0].module, stage)
            if known != stage.keeping(known.kept):
                raise NoStage(*(call.module for call in stage.calls))
            stages[path] = known.keeping([*map(max, known.kept, stage.kept)])
            pieces.setdefault(path, []).extend(stage.pieces(inputs))
        for path, own in pieces.items():
            # Each piece makes its share of the tokens.
            sizes = [next(iter(one.values())).numel() for one in own]
            each = int(tokens["is_image"].sum()) / sum(sizes)
            samples.setdefault(path, []).extend(map(Sample, own, (size * each for size in sizes)))
    paths = [call.module for stage in stages.values() for call in stage.calls]
    if shared := {path for path in paths if paths.count(path) > 1}:
        raise NoStage(*shared)
    if len(stages) > _MOST_STAGES:
        parents = [
            path for one in traces for path in one.on_host if any(p.startswith(f"{path}.") for p in paths)
        ]
        raise ExportError(f"its {max(sorted(parents), key=len)} can't be exported for images of every size")
    found = []
    for path, stage in stages.items():
        if (ranges := input_ranges(samples[path], max_length, max_batch)) is None:
            raise NoStage(*(call.module for call in stage.calls))
        found.append((stage, ranges))
    return found


def _compiled(
    model: Any, stage: Stage, inputs: Inputs, built: dict[str, Artifact], compile_stage: Compile
) -> Artifact:
    """`built` has the stages from before the tower was split further."""
    key, paths = json.dumps([stage.encode(), repr(inputs)]), [call.module for call in stage.calls]
    if key not in built:
        with quiet() as messages:
            try:
                few = with_few_tiles(inputs)
                artifact = compile_stage(StageModule(model, stage), few)
                if few != inputs and artifact.main.signature.rows_mix_at is not None:
                    artifact = compile_stage(StageModule(model, stage), inputs)
            except TrtQuantError as error:
                if stage.is_flat or not is_beyond_us(error):
                    raise
                raise NoStage(*paths) from error
            if any(ASSUMED in text for text in messages):
                raise NoStage(*paths)
        built[key] = artifact
    return built[key]


def is_beyond_us(error: TrtQuantError) -> bool:
    """Whether the model's code is the cause, and not the user's arguments or the machine."""
    is_of_a_program = (error.where or "").startswith(("input ", "stage "))
    return isinstance(error, ExportError | EngineBuildError) or (
        is_of_a_program and type(error) is TrtQuantError
    )


def _check_host(host: Host, prompt: Mapping[str, Any], traced: Trace) -> None:
    """A model that was changed after it was made may not be the one that its config describes."""
    runs = iter(traced.runs)

    def replay(_: str, stage: Stage, inputs: dict[str, Tensor]) -> list[Tensor]:
        run = next(runs)
        _check_equal(inputs, run.inputs, stage.calls[0].module)
        return [one.cpu() for one, is_kept in zip(run.outputs, stage.kept, strict=True) if is_kept]

    _check_equal(host.read(prompt, replay), traced.tokens, "decoder")


def _check_equal(found: Any, wanted: Any, where: str) -> None:
    for ours, theirs in zip(
        pytree.tree_leaves(found), map(Tensor.cpu, pytree.tree_leaves(wanted)), strict=True
    ):
        if (
            ours.shape != theirs.shape
            or not (ours.float() - theirs.float()).norm() <= _CLOSE * theirs.float().norm()
        ):
            raise ExportError(f"a model that is made from its config gives its {where} other inputs")


def _needed(traces: Sequence[Trace]) -> dict[str, Any]:
    """Return an example of each input that is not always zero."""
    tokens = traces[0].tokens
    used = {
        name
        for one in traces
        for name, value in one.tokens.items()
        if any(map(torch.any, pytree.tree_leaves(value)))
    }
    if tokens["position_offsets"].shape[2] > 1:
        used.add("position_offsets")
    return {name: value for name, value in tokens.items() if name in used}


def _longest_block(traces: Sequence[Trace], max_length: int) -> int:
    """A block whose length depends on the prompt may be as long as that."""
    longest = {int(one.tokens["sees_ahead"].max()) + 1 for one in traces}
    return longest.pop() if len(longest) == 1 else max_length
