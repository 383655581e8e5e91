"""Chooses the measures that fit a model's output, and sums them over batches."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trt_quant.data.batches import Batch
from trt_quant.data.padding import Padding, named_inputs, tokens_of, without_padding
from trt_quant.data.running import float_outputs
from trt_quant.errors import TrtQuantError
from trt_quant.quality.noise import check_sound, decibels, error_energy, no_output, signal_energy
from trt_quant.quality.ranking import correlation, rank_correlation
from trt_quant.report.quality import Quality, Sample

_MEANS = ("cosine", "top1_agreement", "kl")


class Measures:
    """Compares outputs batch by batch, so that only one batch's are held at a time.

    `is_causal` says that the reference predicts each next token of its input.
    """

    def __init__(self, reference: nn.Module, *, is_causal: bool) -> None:
        self._reference, self._is_causal = reference, is_causal
        self._padding = Padding(reference)
        self._image_token = getattr(getattr(reference, "config", None), "image_token_id", None)
        self._vocabularies = {
            one.num_embeddings for one in reference.modules() if isinstance(one, nn.Embedding)
        }
        self._signal: dict[str, float] = defaultdict(float)
        self._noise: dict[str, float] = defaultdict(float)
        self._sums: dict[str, float] = defaultdict(float)
        self._samples: list[Sample] = []
        self._scores: list[tuple[float, float]] = []
        self._predictions = self._next_tokens = 0

    def add(self, index: int, batch: Batch, expected_output: Any, actual_output: Any) -> None:
        expected = {n: one for n, one in float_outputs(expected_output).items() if not _is_loss(n, one)}
        real = self._padding.real_parts(batch, expected)
        expected = {name: without_padding(one, real.get(name)) for name, one in expected.items()}
        check_sound(expected, index)
        if not expected:
            raise no_output(self._reference)
        named = (name for part in ("logits", "sentence_embedding") for name in expected if part in name)
        main = next(named, next(iter(expected)))
        pairs = _paired(expected, float_outputs(actual_output), main, index)
        pairs = {name: (one, without_padding(other, real.get(name))) for name, (one, other) in pairs.items()}
        for name, (wanted, got) in pairs.items():
            self._signal[name] += signal_energy(wanted)
            self._noise[name] += error_energy(wanted, got)
        wanted, got = (torch.atleast_2d(one.unsqueeze(-1) if one.dim() == 1 else one) for one in pairs[main])
        # Padding along a later axis than the second stays as zeros.
        is_by_row = main in real and real[main].dim() > 1 and real[main].shape[2:].numel() == 1
        mask = real[main].flatten(1).expand(wanted.shape[:2]) if is_by_row else None
        inputs = named_inputs(self._reference, batch)
        are_tokens = ("last_hidden_state" in main and "input_ids" in inputs) or any(
            wanted.shape[:-1] == tokens.mask.shape for tokens in tokens_of(self._reference, batch).values()
        )
        are_logits = self._are_logits(main, wanted, inputs)
        ids = inputs.get("input_ids") if self._is_causal and are_logits else None
        ids = ids if ids is not None and ids.shape == wanted.shape[:2] else None
        for row in range(len(wanted)):
            kept = slice(None) if mask is None else mask[row]
            one, other = wanted[row][kept].float(), got[row][kept].float()
            targets = None if ids is None else ids[row][kept][1:]
            if targets is not None and self._image_token is not None and one.numel():
                # An image's tokens are never generated, and would outnumber those of the text.
                is_text = F.pad(targets.cpu() != self._image_token, (0, 1), value=True)
                one, other, targets = one[is_text], other[is_text], targets[is_text[:-1]]
            if one.numel():
                found = _of_logits(one, other) if are_logits else _of_features(one, other, are_tokens)
                self._add_sample(one, other, found)
                if one.numel() == 1:
                    self._scores.append((float(one), float(other)))
                if targets is not None:
                    self._add_next_tokens(targets, one, other)

    def result(self) -> Quality:
        if not any(self._signal.values()):
            raise no_output(self._reference)
        means = {name: self._sums[name] / self._predictions for name in _MEANS if name in self._sums}
        for name in ("perplexity", "reference_perplexity") if self._next_tokens else ():
            means[name] = float(torch.tensor(self._sums[name] / self._next_tokens, dtype=torch.float64).exp())
        noise = max(self._noise[name] / signal for name, signal in self._signal.items() if signal)
        if self._samples and len(self._scores) == len(self._samples):
            expected, actual = torch.tensor(self._scores, dtype=torch.float64).t()
            means["rank_correlation"] = rank_correlation(expected, actual)
            if not math.isnan(centred := correlation(expected, actual)):
                means["cosine"] = centred
        return Quality(decibels(noise), predictions=self._predictions, samples=self._samples, **means)

    def _are_logits(self, name: str, output: Tensor, inputs: Mapping[str, Any]) -> bool:
        """Whether the output scores classes: by its name, as a bare matrix, or by spanning the vocabulary."""
        if "logits" in name:
            return output.shape[1 if output.dim() > 3 else -1] > 1
        if name not in ("", "[0]") or output.shape[-1] < 2:
            return False
        has_ids = any(isinstance(one, Tensor) and one.dtype == torch.int64 for one in inputs.values())
        return output.dim() == 2 or (output.dim() == 3 and has_ids and output.shape[-1] in self._vocabularies)

    def _add_sample(self, expected: Tensor, actual: Tensor, found: dict[str, Tensor]) -> None:
        for name, values in found.items():
            self._sums[name] += float(values.double().sum())
        self._predictions += len(found["cosine"])
        signal, noise = signal_energy(expected), error_energy(expected, actual)
        ratio = noise / signal if signal else noise and math.inf
        self._samples.append(
            Sample(decibels(ratio), **{n: float(v.double().mean()) for n, v in found.items()})
        )

    def _add_next_tokens(self, targets: Tensor, expected: Tensor, actual: Tensor) -> None:
        self._next_tokens += len(targets)
        for name, logits in (("perplexity", actual), ("reference_perplexity", expected)):
            self._sums[name] += float(F.cross_entropy(logits[:-1], targets.long(), reduction="sum"))


def _is_loss(path: str, output: Tensor) -> bool:
    """Whether it is named "loss", or is a single number with that word in its name, such as "aux_loss"."""
    names = re.findall(r"\w+", path.lower())
    words = {word for name in names for word in name.split("_")}
    return names[-1:] == ["loss"] or (not output.dim() and not words.isdisjoint(("loss", "losses")))


def _paired(
    expected: dict[str, Tensor], actual: dict[str, Tensor], main: str, index: int
) -> dict[str, tuple[Tensor, Tensor]]:
    """Match the outputs by name, on the CPU. An engine may return fewer, or in another container."""
    if main not in actual and actual:
        actual = {
            main: next((one for name, one in actual.items() if "logits" in name), next(iter(actual.values())))
        }
    pairs = {name: (one.cpu(), actual[name].cpu()) for name, one in expected.items() if name in actual}
    unequal = [name for name, (one, other) in pairs.items() if one.shape != other.shape]
    if unequal or main not in pairs:
        name = unequal[0] if unequal else main
        found = f"has shape {list(actual[name].shape)}" if unequal else "is missing"
        raise TrtQuantError(
            f"the model's output{name} {found}, and the reference's has shape {list(expected[name].shape)}",
            where=f"batch {index}",
            remedy="Pass the float model that this one was made from.",
        )
    return pairs


def _of_logits(expected: Tensor, actual: Tensor) -> dict[str, Tensor]:
    """Measure each prediction of one sample. A segmentation has its classes before its pixels."""
    expected, actual = (
        one.flatten(1).t() if one.dim() > 2 else torch.atleast_2d(one) for one in (expected, actual)
    )
    wanted, got = expected.log_softmax(-1), actual.log_softmax(-1)
    shares = wanted.exp()
    kl = torch.where(shares > 0, shares * (wanted - got), 0.0).sum(-1).clamp(min=0)
    agrees = (expected.argmax(-1) == actual.argmax(-1)) & ~actual.isnan().any(-1)
    return {
        "cosine": _cosine(expected, actual),
        "top1_agreement": agrees,
        "kl": kl.nan_to_num(math.inf, math.inf),
    }


def _of_features(expected: Tensor, actual: Tensor, are_tokens: bool) -> dict[str, Tensor]:
    # The mean over a text's tokens is its embedding in most sentence encoders.
    pooled = (one.mean(0) if are_tokens and one.dim() == 2 else one.flatten() for one in (expected, actual))
    return {"cosine": _cosine(*pooled).reshape(1)}


def _cosine(expected: Tensor, actual: Tensor) -> Tensor:
    both_masked = expected.isinf() & (expected == actual)
    expected, actual = expected.masked_fill(both_masked, 0), actual.masked_fill(both_masked, 0)
    cosine = F.cosine_similarity(expected, actual, dim=-1, eps=1e-18).clamp(-1, 1)
    return torch.where((expected == actual).all(-1), 1.0, cosine)
