"""Where an artifact keeps its LoRA adapter: in constants of the program, which its engines get as inputs.

Layers of one shape share two stacks, ``[layers, rank, inputs]`` and ``[layers, outputs, rank]``, because each
input of an engine costs time on every call. An adapter of a lower rank is padded with zeros.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from trt_quant.errors import TrtQuantError
from trt_quant.runtime.artifact import MAIN, Artifact

LORA = "lora.json"


class Slot(NamedTuple):
    """A layer's place: the names of its two stacks, and its position in them."""

    down: str
    up: str
    position: int


def slots_of(artifact: Artifact) -> dict[str, Slot]:
    """Return the slot of each layer that can take an adapter, by its path in the base model."""
    if LORA not in artifact.attachments:
        raise TrtQuantError(
            "it was compiled with no room for an adapter",
            where=artifact.file_name,
            remedy="Compile it with lora_rank, the largest rank that it should take.",
        )
    try:
        slots = {path: Slot(*slot) for path, slot in json.loads(artifact.attachments[LORA])["slots"].items()}
        constants: Mapping[str, Tensor] = artifact.main.body.constants  # type: ignore[assignment]
        if all(
            0 <= slot.position < min(len(constants[slot.down]), len(constants[slot.up]))
            for slot in slots.values()
        ):
            return slots
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise artifact.damaged(LORA) from error
    raise artifact.damaged(LORA)


def layer_names_of(artifact: Artifact) -> dict[str, str | None]:
    """Return the slot's path for each name that an adapter may use; None for a module that never runs."""
    own = {path: path for path in slots_of(artifact)}
    names = json.loads(artifact.attachments[LORA]).get("names", {})
    if not isinstance(names, dict) or any(
        path is not None and str(path) not in own for path in names.values()
    ):
        raise artifact.damaged(LORA)
    return {**{name: path and str(path) for name, path in names.items()}, **own}


def with_slots(
    artifact: Artifact,
    slots: Mapping[str, Slot],
    stacks: Mapping[str, Tensor],
    names: Mapping[str, str | None],
) -> Artifact:
    """Turn the program's last inputs, which are the stacks, into its constants.

    `names` are those that `layer_names_of` returns besides the slots' own.
    """
    program, count = artifact.main, len(artifact.main.signature.inputs) - len(stacks)
    signature = dataclasses.replace(program.signature, inputs=program.signature.inputs[:count])
    body = dataclasses.replace(program.body, inputs=program.body.inputs[:count])
    program = dataclasses.replace(program, signature=signature, body=body)
    artifact = artifact.replace(programs={**artifact.programs, MAIN: program})
    return _with_constants(
        artifact.attach({LORA: json.dumps({"slots": slots, "names": names}).encode()}), stacks
    )


def with_adapter(artifact: Artifact, adapter: Mapping[str, tuple[Tensor, Tensor]], where: str) -> Artifact:
    """Return the artifact with this adapter alone: for some layers, ``down`` and the scaled ``up``."""
    slots, constants = slots_of(artifact), artifact.main.body.constants
    names = {name for slot in slots.values() for name in slot[:2]}
    stacks = {name: torch.zeros_like(constants[name]) for name in names}  # type: ignore[arg-type]
    for path, (down, up) in adapter.items():
        slot, rank = slots[path], len(down)
        down_slot, up_slot = stacks[slot.down][slot.position], stacks[slot.up][slot.position]
        if rank > len(down_slot):
            cause = f"its rank for {path} is {rank}, but the engine takes up to {len(down_slot)}"
            raise TrtQuantError(cause, where=where, remedy=f"Compile with lora_rank={rank}.")
        if (down.shape[1], len(up)) != (down_slot.shape[1], len(up_slot)):
            cause = (
                f"it takes {path} from {down.shape[1]} to {len(up)} features, but that layer goes from "
                f"{down_slot.shape[1]} to {len(up_slot)}"
            )
            raise TrtQuantError(cause, where=where, remedy="Use an adapter that was trained on this model.")
        down_slot[:rank], up_slot[:, :rank] = down, up
        if not (down_slot.isfinite().all() and up_slot.isfinite().all()):
            cause = f"its scaled weights for {path} are not finite in {up_slot.dtype}"
            raise TrtQuantError(cause, where=where, remedy="Check the adapter and its scale.")
    return _with_constants(artifact, stacks)


def _with_constants(artifact: Artifact, stacks: Mapping[str, Tensor]) -> Artifact:
    """The engines are shared, so nothing is built or loaded again."""
    body = dataclasses.replace(artifact.main.body, constants={**artifact.main.body.constants, **stacks})
    return artifact.replace(
        programs={**artifact.programs, MAIN: dataclasses.replace(artifact.main, body=body)}
    )
