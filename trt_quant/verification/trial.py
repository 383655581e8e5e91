"""One comparison of the model with the networks, on one set of inputs."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from trt_quant.errors import TrtQuantError
from trt_quant.runtime.artifact import Artifact
from trt_quant.signature.probe import Probe
from trt_quant.verification.attention import rounded_softmaxes
from trt_quant.verification.measuring import LIMIT_DB, Comparison, judge
from trt_quant.verification.recording import EagerRun, record_export_branches
from trt_quant.verification.replaying import Place, Replay, outputs_by_keys

LAYER_KINDS = ("matmul", "convolution", "attention")

_REQUIRED_DB = {torch.float32: 70.0, torch.float16: 55.0, torch.bfloat16: 40.0}
# INT8's own noise is at 41 to 44 dB, so BF16's figure would let a lost Q/DQ through.
_INT8_LAYER_DB = 45.0
# The noise that models rounding is this far below what a value of the type must reach.
_NOISE_MARGIN_DB = 7.0
_NOISE_DRAWS = 8


@dataclass(frozen=True)
class Trial:
    """The verdict at each place, and the network's layers that the model did not run."""

    verdicts: dict[Place, Comparison]
    missing: list[Probe]

    @property
    def passed(self) -> bool:
        return not self.missing and all(verdict.passed for verdict in self.verdicts.values())


def run_trial(
    model: nn.Module | ExportedProgram,
    artifact: Artifact,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    recording: EagerRun,
    probes: Collection[Probe],
) -> Trial:
    """Compare the networks with the model's recorded run on these arguments, at the outputs and `probes`."""
    inputs = artifact.main.signature.flatten(args, kwargs)

    def compare(values: Mapping[Probe, Tensor]) -> Trial:
        replay = Replay(artifact.main, inputs, {probe: values[probe] for probe in probes if probe in values})
        missing = [p for p in probes if p.kind in (*LAYER_KINDS, "embedding") and p not in values]
        return Trial(_judge_all(artifact, replay, outputs_by_keys(recording.output)), missing)

    trial = compare(recording.values)
    softmaxes = rounded_softmaxes(artifact.report)
    if not trial.passed and (
        values := record_export_branches(model, args, kwargs, probes, recording, softmaxes)
    ):
        return compare(values)
    return trial


def _judge_all(artifact: Artifact, replay: Replay, outputs: dict[Place, Any]) -> dict[Place, Comparison]:
    actual = replay.run()
    if (count := len(actual) - len(replay.values)) != len(outputs):
        raise TrtQuantError(
            f"the model returns {len(outputs)} values, and the engine {count}",
            remedy="Pass the model that was compiled.",
        )
    expected: dict[Any, Any] = {**replay.values, **outputs}
    by_type = _required_db(artifact, [*replay.inputs, *outputs.values()])
    input_types = {layer.name: layer.input_type for layer in artifact.report.layers}

    def input_type(place: Place) -> str:
        if isinstance(place, Probe) and place.kind in ("matmul", "convolution"):
            return input_types.get(place.module) or ""
        return ""

    def judge_at(place: Place, tied: Sequence[Any] = (), perturbed: Sequence[Any] = ()) -> Comparison:
        required = max(by_type, _INT8_LAYER_DB) if input_type(place) == "int8" else by_type
        if place not in expected:
            return Comparison(-LIMIT_DB, required, "the model has no such output")
        # An MX scale is a power of two, so the division is exact and all implementations agree on ties.
        tied = () if input_type(place).startswith("mx") else tied
        others = ([run[place] for run in runs] for runs in (tied, perturbed))
        return judge(expected[place], actual[place], required, *others)

    def doubtful() -> set[Place]:
        """The floats that failed by an amount, which rounding may still explain."""
        failed = (place for place, v in verdicts.items() if not v.passed and v.sqnr_db > -LIMIT_DB)
        return {place for place in failed if verdicts[place].required_db < LIMIT_DB}

    verdicts = {
        place: judge_at(place)
        for place, value in actual.items()
        if value is not None or expected.get(place) is not None
    }
    # Other rounding can take the network where it fails, such as to an index out of range.
    with contextlib.suppress(TrtQuantError):
        if places := doubtful():
            # A library that multiplies by a reciprocal rounds some exact ties the other way, as a GPU may.
            tied = [replay.run(places, tie_bias=bias) for bias in (1, -1)]
            verdicts |= {place: judge_at(place, tied) for place in places}
        if places := doubtful():
            noise = 10 ** (-(by_type + _NOISE_MARGIN_DB) / 20)
            perturbed = [replay.run(places, noise=noise, seed=seed) for seed in range(_NOISE_DRAWS)]
            verdicts |= {place: judge_at(place, tied, perturbed) for place in places}
    return verdicts


def _required_db(artifact: Artifact, values: Sequence[Any]) -> float:
    """Return the agreement to require, by the coarsest float type in the networks and among these values."""
    types = {value.dtype for value in values if isinstance(value, Tensor)}
    for engine in artifact.engines:
        types |= {t.torch_dtype for t in engine.kept_network().tensors.values() if "float" in t.dtype}
    return min(_REQUIRED_DB[dtype] for dtype in (torch.float32, *types) if dtype in _REQUIRED_DB)
