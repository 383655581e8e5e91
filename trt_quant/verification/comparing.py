"""Compares a compiled model with its source on the user's inputs and at other sizes."""

from __future__ import annotations

import itertools
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from trt_quant.common.text import first_line
from trt_quant.errors import TrtQuantWarning
from trt_quant.report.verification import LayerCheck, LayerError, Verification
from trt_quant.runtime.artifact import Artifact
from trt_quant.signature.probe import Probe
from trt_quant.verification.attention import rounded_softmaxes
from trt_quant.verification.measuring import ALL_NAN, LIMIT_DB, Comparison, sqnr_db
from trt_quant.verification.ranking import float_values
from trt_quant.verification.recording import EagerRun, after_batch_norm, record
from trt_quant.verification.replaying import Output, Place, Replay
from trt_quant.verification.sizes import Resizer
from trt_quant.verification.trial import LAYER_KINDS, run_trial

_NOT_RUN = Comparison(-LIMIT_DB, LIMIT_DB, "not checked: the model did not run this layer")


def compare(
    model: nn.Module | ExportedProgram,
    artifact: Artifact,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    float_model: nn.Module | ExportedProgram | None = None,
    repair: Callable[[dict[str, Any]], dict[str, Any]] = dict,
) -> Verification:
    """Compare the main program's networks with the model that it was compiled from.

    `repair` makes the arguments valid again after they were resized, if some index into others.
    """
    inputs = artifact.main.signature.flatten(args, kwargs)
    probes = list(dict.fromkeys(probe for engine in artifact.engines for probe in engine.probes))
    normalized = [] if float_model is None else [after_batch_norm(probe) for probe in probes]
    recording = record(
        model, args, kwargs, {*probes, *normalized}, softmaxes=rounded_softmaxes(artifact.report)
    )
    losses = {}
    if float_model is not None:
        in_float = float_values(float_model, args, kwargs, recording.values)
        actual = Replay(artifact.main, inputs, in_float).run()
        losses = {probe: sqnr_db(value, actual[probe]) for probe, value in in_float.items()}

    trial = run_trial(model, artifact, args, kwargs, recording, probes)
    verdicts = trial.verdicts | dict.fromkeys(trial.missing, _NOT_RUN)
    tried, skipped = (
        _try_other_sizes(model, artifact, inputs, recording, probes, repair, verdicts)
        if trial.passed
        else ([], [])
    )

    layers = [probe for probe in probes if probe in verdicts and probe.kind in LAYER_KINDS]
    others = [place for place in verdicts if place.kind not in LAYER_KINDS]
    names = _unique_names(layers) | _unique_names(others)
    if trial.missing:
        warnings.warn(
            f"the model did not run {len(trial.missing)} of the engine's layers, such as "
            f"{names[trial.missing[0]] or '(model)'}. Is it the model that was compiled?",
            TrtQuantWarning,
            stacklevel=3,
        )
    ranking = [LayerError(names[probe], probe.kind, figure) for probe, figure in losses.items()]
    return Verification(
        [LayerCheck(names[probe], probe.kind, *verdicts[probe]) for probe in layers],
        [LayerCheck(names[place], place.kind, *verdicts[place]) for place in others],
        sorted(ranking, key=lambda error: error.sqnr_db),
        sorted({layer.name for layer in artifact.report.layers} - {probe.module for probe in layers}),
        tried,
        skipped,
    )


def _try_other_sizes(
    model: nn.Module | ExportedProgram,
    artifact: Artifact,
    inputs: Sequence[Any],
    given: EagerRun,
    probes: Sequence[Probe],
    repair: Callable[[dict[str, Any]], dict[str, Any]],
    verdicts: dict[Place, Comparison],
) -> tuple[list[str], list[str]]:
    """Put each place's first failure at another size into `verdicts`. Return the shapes tried and skipped."""
    signature = artifact.main.signature
    leaves = pytree.tree_leaves((inputs, given.output, given.values))
    resizer = Resizer(signature, inputs, sum(leaf.numel() for leaf in leaves if isinstance(leaf, Tensor)))
    planned, too_large = resizer.plan()
    tried, skipped = [], [f"{resizer.describe(sizes)}: too large to simulate" for sizes in too_large]
    for sizes in planned:
        shapes = resizer.describe(sizes)
        args, kwargs = signature.as_call(repair(signature.arguments_from(resizer.resize(sizes))))
        try:
            recording = record(model, args, kwargs, set(probes), softmaxes=rounded_softmaxes(artifact.report))
        except Exception as error:  # The resized values may be invalid, as an index beyond a smaller size is.
            skipped.append(f"{shapes}: the model fails there ({first_line(error):.120})")
            continue
        tried.append(shapes)
        # A module may run other layers at this size. Then only the values after it can be compared.
        comparable = [p for p in probes if recording.counts[p[:2]] == given.counts[p[:2]]]
        try:
            found = run_trial(model, artifact, args, kwargs, recording, comparable).verdicts
        except Exception as error:  # From the simulator, or from an operator that PyTorch runs.
            last = next(reversed(verdicts), Output(()))
            found = {last: Comparison(-LIMIT_DB, LIMIT_DB, f"the engine fails ({first_line(error)})")}
        for place, verdict in found.items():
            # NaN in both is the right answer to some sizes, such as a variance of one value.
            is_new_failure = not verdict.passed and verdict.problem != ALL_NAN
            if is_new_failure and (place not in verdicts or verdicts[place].passed):
                problem = f"at {shapes}: {verdict.problem or 'the agreement is too low'}"
                verdicts[place] = verdict._replace(problem=problem)
    return tried, skipped


def _unique_names(places: Iterable[Place]) -> dict[Place, str]:
    """Name each place by its module or keys. Those that share a name get ``#1``, ``#2`` and so on."""
    plain = {
        place: place.module
        if isinstance(place, Probe)
        else "output" + "".join(f"[{k!r}]" for k in place.keys)
        for place in places
    }
    counts = Counter(plain.values())
    numbers = {name: itertools.count(1) for name in counts}
    return {
        place: name if counts[name] == 1 else f"{name or '(model)'}#{next(numbers[name])}"
        for place, name in plain.items()
    }
