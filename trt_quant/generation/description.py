"""What a compiled language model knows about itself, besides its tensors."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trt_quant.errors import TrtQuantError
from trt_quant.generation import DESCRIPTION

if TYPE_CHECKING:
    from trt_quant.runtime.compiled import CompiledModule


@dataclass(frozen=True)
class Description:
    """Attributes:
    vocabulary: The number of rows in the embedding table.
    positions_skip_padding: Whether the model, given no positions, counts only unmasked tokens.
    generation_config: The model's defaults for ``generate``.
    """

    vocabulary: int
    positions_skip_padding: bool
    generation_config: dict[str, Any]

    def encode(self) -> bytes:
        return json.dumps(vars(self)).encode()

    @classmethod
    def of(cls, compiled: CompiledModule) -> Description:
        if DESCRIPTION not in compiled._attachments:
            raise TrtQuantError(
                "it was not compiled as a language model with a cache",
                where=file_name(compiled),
                remedy="Compile a causal language model with trt_quant.compile_language_model, or with "
                "`trt-quant compile` and neither --no-cache nor --input.",
            )
        try:
            data = json.loads(compiled._attachments[DESCRIPTION])
            return cls(
                int(data["vocabulary"]), bool(data["positions_skip_padding"]), dict(data["generation_config"])
            )
        except (ValueError, TypeError, KeyError) as error:
            raise damaged(compiled, DESCRIPTION) from error


def file_name(compiled: CompiledModule) -> str | None:
    return next((engine._file_name for engine in compiled.engines), None)


def damaged(compiled: CompiledModule, attachment: str) -> TrtQuantError:
    return TrtQuantError(
        f"its attachment {attachment} can't be read",
        where=file_name(compiled),
        remedy="Upgrade trt-quant and transformers, or compile the model again.",
    )
