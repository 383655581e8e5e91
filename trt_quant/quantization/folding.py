"""Folds AWQ's and SmoothQuant's smoothing scales into the preceding module, where they cost nothing.

linear(norm(x) * s, W / s)  ->  the norm's weight and bias times s

Each candidate module is tested numerically, so no table of architectures is needed. A norm that also feeds a
residual fails the test, as does a layer followed by a nonlinearity. The layers' own outputs are compared as
well as the block's, since a faint residual branch would hide a mismatch.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from trt_quant.data.running import float_outputs
from trt_quant.errors import TrtQuantError
from trt_quant.quantization.blocks import ReplayError
from trt_quant.quantization.calibration import CalibratedBlock, LayerGroup
from trt_quant.quantization.weights import scaled

_CANDIDATES = 2
# The test's scales are 1 and 2, which are exact unless a value is subnormal.
_TOLERANCE = 5e-3
_KEPT_VALUES = 4096


class FoldTargets:
    """Finds the modules of one block into whose output channels smoothing scales can be folded."""

    def __init__(self, model: nn.Module, block: CalibratedBlock) -> None:
        self._model, self._block = model, block
        self._order: list[str] = []
        self._expected: dict[str, Tensor] = {}
        self._results: dict[tuple[str, int], Tensor] | None = None

    def of(self, group: LayerGroup) -> str | None:
        """Return the path of the module that can take the group's smoothing scales, if there is one."""
        self._run_first()
        first = min((self._order.index(path) for path in _layers(group) if path in self._order), default=0)
        width = group.weights[0].inputs
        earlier = [path for path in dict.fromkeys(reversed(self._order[:first])) if self._has(path, width)]
        for path in earlier[:_CANDIDATES]:
            names = [f"{path}.{name}" for name, _ in self._model.get_submodule(path).named_parameters()]
            if self._expected and self._is_unchanged(names, group):
                return path
        return None

    def allows_multiply(self, group: LayerGroup) -> bool:
        """Whether the scales can be a separate multiply: not if the weights are also read directly."""
        self._run_first()
        scales = _test_scales(group.weights[0].inputs)

        def multiply(_: Any, args: Any, kwargs: Any) -> Any:
            if args:
                return (args[0] * scales.to(args[0]), *args[1:]), kwargs
            name = next(iter(kwargs))
            return args, {**kwargs, name: kwargs[name] * scales.to(kwargs[name])}

        with contextlib.ExitStack() as hooks:
            for path in _layers(group):
                layer = self._model.get_submodule(path)
                hooks.enter_context(layer.register_forward_pre_hook(multiply, with_kwargs=True))
            return self._is_unchanged([], group)

    def _run_first(self) -> None:
        if self._results is not None:
            return
        uses = Counter(parameter for _, parameter in self._model.named_parameters(remove_duplicate=False))
        with contextlib.ExitStack() as hooks:
            for path, module in self._model.get_submodule(self._block.path).named_modules(
                prefix=self._block.path
            ):
                own = dict(module.named_parameters())
                is_plain = (
                    "weight" in own
                    and own.keys() <= {"weight", "bias"}
                    and path not in self._block.called_outside
                )
                if path and is_plain and all(uses[parameter] == 1 for parameter in own.values()):

                    def note(*_: Any, path: str = path) -> None:
                        self._order.append(path)

                    hooks.enter_context(module.register_forward_hook(note))
            self._expected, self._results = self._run(self._block.groups)

    def _run(self, groups: list[LayerGroup]) -> tuple[dict[str, Tensor], dict[tuple[str, int], Tensor]]:
        """Return the block's outputs, and some values of the result of each call of the groups' layers."""
        results: dict[tuple[str, int], Tensor] = {}
        calls: Counter[str] = Counter()
        with contextlib.ExitStack() as hooks:
            for path in (path for group in groups for path in _layers(group)):

                def keep(_: Any, args: Any, output: Any, path: str = path) -> None:
                    calls[path] += 1
                    if isinstance(output, Tensor):
                        stride = output.numel() // _KEPT_VALUES | 1
                        results[path, calls[path]] = output.flatten()[::stride].clone()

                hooks.enter_context(self._model.get_submodule(path).register_forward_hook(keep))
            return float_outputs(self._block.run_once()), results

    def _has(self, path: str, width: int) -> bool:
        """Whether it is a norm of this width, or one of the block's linear layers with so many outputs."""
        module = self._model.get_submodule(path)
        weight = module.get_parameter("weight")
        is_ours = any(path in one.layers for group in self._block.groups for one in group.weights)
        return len(weight) == width and (weight.dim() == 1 or (is_ours and type(module) is nn.Linear))

    def _is_unchanged(self, names: list[str], group: LayerGroup) -> bool:
        """Whether the outputs are unchanged with scales moved from the group into these parameters."""
        assert self._results is not None
        try:
            with self._scaled(names, group, _test_scales(group.weights[0].inputs)):
                outputs, results = self._run([group])
        except (ReplayError, TrtQuantError):
            return False
        own = {call: values for call, values in self._results.items() if call[0] in _layers(group)}
        actual: dict[Any, Tensor] = {**outputs, **results}
        for name, wanted in (*self._expected.items(), *own.items()):
            if name not in actual or actual[name].shape != wanted.shape:
                return False
            # Compare elementwise: outliers would dominate a norm.
            typical = float(wanted.float().abs().nan_to_num(0, 0, 0).median()) if wanted.numel() else 0
            close = torch.isclose(actual[name].float(), wanted.float(), _TOLERANCE, _TOLERANCE * typical)
            if (~close).sum() > wanted.numel() // 100:
                return False
        return True

    @contextlib.contextmanager
    def _scaled(self, names: list[str], group: LayerGroup, scales: Tensor) -> Iterator[None]:
        changes = [(self._model.get_parameter(name), scales, 0) for name in names]
        for weight in group.weights:
            parameter = self._model.get_submodule(weight.layers[0]).get_parameter("weight")
            changes.append((parameter, 1 / scales, 0 if weight.transposed else 1))
        with contextlib.ExitStack() as stack:
            for parameter, by, axis in changes:
                stack.callback(setattr, parameter, "data", parameter.data)
                parameter.data = scaled(parameter, by, axis)
            yield


def _layers(group: LayerGroup) -> list[str]:
    return [path for weight in group.weights for path in weight.layers]


def _test_scales(width: int) -> Tensor:
    return torch.randint(1, 3, (width,), generator=torch.Generator().manual_seed(0))
