"""Measures the noise in a model's outputs against a float model's."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from trt_quant.data.batches import Batch
from trt_quant.data.padding import Padding, without_padding
from trt_quant.data.running import blaming, float_outputs, run
from trt_quant.errors import TrtQuantError


def energy(values: Tensor) -> float:
    """Return the sum of squares."""
    if not values.numel():
        return 0.0
    rows = torch.linalg.vector_norm(values, dim=-1, dtype=torch.promote_types(values.dtype, torch.float32))
    return float(rows.double().square().sum())


def decibels(noise: float) -> float:
    """Convert a ratio of noise to signal into a signal-to-noise ratio in dB."""
    return -10 * math.log10(noise) if noise else math.inf


def signal_energy(expected: Tensor) -> float:
    return energy(expected.nan_to_num(0, 0, 0))


def error_energy(expected: Tensor, actual: Tensor) -> float:
    actual = actual.to(expected.device)
    # Equal infinities, such as masked logits, are no error.
    error = energy(torch.where(actual == expected, 0.0, actual.float() - expected.float()))
    return math.inf if math.isnan(error) else error


def check_sound(outputs: Mapping[str, Tensor], index: int) -> None:
    for name, value in outputs.items():
        if value.isnan().any():
            raise TrtQuantError(
                f"the float model's output{name} holds NaN",
                where=f"batch {index}",
                remedy="Pass batches that the model computes soundly.",
            )


def no_output(model: nn.Module) -> TrtQuantError:
    return TrtQuantError(
        "it returns no floating-point tensor, or only zeros",
        where=type(model).__name__,
        remedy="Pass the module that returns the logits or features, in a tensor, tuple or dict.",
    )


class Baseline:
    """A float model's outputs on some batches, kept on the CPU as the reference for trial models.

    Padding is left out of every output.
    """

    def __init__(self, model: nn.Module, batches: Sequence[Batch], padding: Padding | None = None) -> None:
        self.batches = batches
        self.signal: dict[str, float] = {}
        self._expected = []
        self._real: list[dict[str, Tensor]] = []
        padding = padding or Padding(model)
        for index, batch in enumerate(batches):
            outputs = self._outputs(model, index)
            self._real.append(real := padding.real_parts(batch, outputs))
            self._expected.append({n: without_padding(one.cpu(), real.get(n)) for n, one in outputs.items()})
            check_sound(self._expected[-1], index)
            for name, value in self._expected[-1].items():
                self.signal[name] = self.signal.get(name, 0.0) + signal_energy(value)
        if not any(self.signal.values()):
            raise no_output(model)

    def noise(self, model: nn.Module) -> float:
        """Return the ratio of noise to signal over all batches, for the output in which it is largest."""
        noise = dict.fromkeys(self.signal, 0.0)
        for index, expected in enumerate(self._expected):
            actual = self._outputs(model, index)
            for name, wanted in expected.items():
                if name not in actual or actual[name].shape != wanted.shape:
                    return math.inf
                noise[name] += error_energy(
                    wanted, without_padding(actual[name], self._real[index].get(name))
                )
        return max(noise[name] / signal for name, signal in self.signal.items() if signal)

    def _outputs(self, model: nn.Module, index: int) -> dict[str, Tensor]:
        with blaming(index):
            return float_outputs(run(model, self.batches[index]))
