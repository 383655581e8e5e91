"""The parts of a vision tower that are engines. Each is a call of one module, or of a run of blocks."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from trt_quant.generation.steps import Step
from trt_quant.saving import structures, values

PREVIOUS = "."
"""The name of the input that is the result of the call before."""
BOUNDARIES = "cu_seqlens"
"""transformers' name for the ends of the sequences that are packed into one."""

# A model passes the boundaries on only to an attention with this word in its name.
_PACKED = "trt_quant_flash_as_mask"


class Call(NamedTuple):
    """`leaves` are those of ``(args, kwargs)``: ``{"input": name}`` or ``{"fixed": value}``."""

    module: str
    structure: pytree.TreeSpec
    leaves: list[dict[str, Any]]


@dataclass(frozen=True)
class Stage:
    """How the model's code calls a program.

    Attributes:
        result: The structure of the last call's result.
        kept: For each of its leaves, whether the model reads it, and so the program returns it.
        is_flat: Whether it is a linear layer, whose input is flattened to rows.
        group: How many rows it merges into one. Its program takes them on an axis of their own, so that no
            size has to be a multiple of that.
    """

    calls: list[Call]
    result: pytree.TreeSpec
    kept: list[bool]
    is_flat: bool = False
    group: int = 1

    def encode(self) -> dict[str, Any]:
        calls = [
            {"module": path, "structure": structures.encode(structure), "leaves": values.encode(leaves)}
            for path, structure, leaves in self.calls
        ]
        return {**vars(self), "calls": calls, "result": structures.encode(self.result)}

    @classmethod
    def decode(cls, data: Mapping[str, Any]) -> Stage:
        calls = [
            Call(str(one["module"]), structures.decode(one["structure"]), values.decode(one["leaves"]))
            for one in data["calls"]
        ]
        return cls(
            calls,
            structures.decode(data["result"]),
            list(data["kept"]),
            bool(data["is_flat"]),
            int(data["group"]),
        )

    def keeping(self, kept: Sequence[bool]) -> Stage:
        return dataclasses.replace(self, kept=list(kept))

    def pieces(self, inputs: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
        """Return the program's arguments, call by call, for the inputs that the model gives."""
        if self.is_flat:
            return [{name: one.reshape(-1, one.shape[-1]) for name, one in inputs.items()}]
        if self.group > 1:
            return [{name: one.unflatten(0, (-1, self.group)) for name, one in inputs.items()}]
        return _each_image(inputs)

    def joined(self, parts: Sequence[Sequence[Tensor]], inputs: Mapping[str, Tensor]) -> list[Tensor]:
        """Return the results for these inputs on the CPU, from those of their pieces."""
        results = [torch.cat([one.cpu() for one in same]) for same in zip(*parts, strict=True)]
        return [results[0].view(*next(iter(inputs.values())).shape[:-1], -1)] if self.is_flat else results


class StageModule(Step):
    """What is exported for a stage. It returns the leaves that are kept."""

    def __init__(self, model: Any, stage: Stage) -> None:
        super().__init__(model)
        self._stage = stage

    def forward(self, **inputs: Tensor) -> list[Tensor]:  # type: ignore[override]
        result: Any = None
        if self._stage.group > 1:
            inputs = {name: one.flatten(0, 1) for name, one in inputs.items()}
        for path, structure, leaves in self._stage.calls:
            known = {**inputs, PREVIOUS: result}
            filled = [known[leaf["input"]] if "input" in leaf else leaf["fixed"] for leaf in leaves]
            args, kwargs = pytree.tree_unflatten(filled, structure)
            module = self.get_base_model().get_submodule(path)
            with attending_by_mask(module, kwargs) as kwargs:
                result = module(*args, **kwargs)
        return list(itertools.compress(pytree.tree_leaves(result), self._stage.kept))


@contextlib.contextmanager
def attending_by_mask(module: nn.Module, kwargs: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Give packed sequences one attention with a mask, in place of a loop over them. Yield the arguments."""
    with contextlib.ExitStack() as stack:
        if torch.is_tensor(kwargs.get(BOUNDARIES)):
            ALL_ATTENTION_FUNCTIONS[_PACKED] = _attend_within_sequences
            configs = (vars(one).get("config") for one in module.modules())
            for config in {id(one): one for one in configs if one is not None}.values():
                stack.enter_context(mock.patch.object(config, "_attn_implementation_internal", _PACKED))
            # The model would compute this from the values, and the mask has no use for it.
            kwargs = kwargs | ({"max_seqlen": 1} if "max_seqlen" in kwargs else {})
        yield kwargs


def _attend_within_sequences(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *, cu_seq_lens_q: Tensor, **options: Any
) -> Any:
    mask, count = None, cu_seq_lens_q.shape[0]
    if not (isinstance(count, int) and count == 2):
        places = torch.arange(query.shape[2], device=query.device)
        sequences = (places[:, None] >= cu_seq_lens_q).int().sum(1)
        mask = (sequences[:, None] == sequences)[None, None]
    return sdpa_attention_forward(
        module, query, key, value, mask, scaling=options.get("scaling"), is_causal=False
    )


def _each_image(inputs: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
    """Split packed inputs where no attention crosses, which is between images. Other inputs stay whole."""
    ends = {name: one for name, one in inputs.items() if name.startswith(BOUNDARIES)}
    if not ends:
        return [dict(inputs)]
    shared = sorted(set.intersection(*(set(one.tolist()) for one in ends.values())))
    return [
        {
            name: one[(one >= start) & (one <= stop)] - start if name in ends else one[start:stop]
            for name, one in inputs.items()
        }
        for start, stop in itertools.pairwise(shared)
    ]
