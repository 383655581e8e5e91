"""The result of a compilation as plain data. `CompiledModule` wraps it, and `saving` writes it to a file."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from trt_quant.errors import TrtQuantError
from trt_quant.formats.state import StateSnapshot
from trt_quant.report.report import Report
from trt_quant.runtime.engine import Engine
from trt_quant.runtime.program import Program

MAIN = "forward"
"""The name of the program that calling the module runs. A language model's is its decoding step."""
ENCODER = "encoder"
"""The program that runs before the first step: an encoder, or in an older file a vision tower."""
IMAGES = "images.json"
"""The attachment that says how a model's own code calls the programs of its vision tower."""
SIMULATOR_ONLY = "simulator/"
"""Starts the names of the attachments that are saved only with the networks. They may be mapped."""


@dataclass(frozen=True)
class LanguageModel:
    """What generating needs to know about a language model, besides its programs.

    Attributes:
        vocabulary: The number of rows in the embedding table.
        positions_skip_padding: Whether the model, given no positions, counts only unmasked tokens.
        generation_config: The model's defaults for ``generate``.
        has_fixed_cache: Whether the step updates a cache of fixed size in place, or returns a longer one.
        has_windows: Whether some layers of a step with a fixed cache use sliding-window attention.
        image_token: For a model that takes images and has no whole processor, the placeholder token.
        key_lengths: Whether attention over a fixed cache takes key lengths, or a mask. None in an older
            file, whose fixed cache always does.
        max_length: The most tokens that a row holds. A sliding-window layer's cache may have fewer slots.
            None in an older file, where the step's shapes give it.
        image_length: The number of times that `image_token` is repeated for one image.
        image_inputs: What its processor makes for a prompt with images, besides the token ids and their mask.
        needs_images: Whether a prompt's text attends in both directions, which only its processor marks.
        chats_by_tokenizer: Whether a chat with no images takes the tokenizer's template, not the processor's.
        why_no_images: For a model with a vision tower that was compiled for text alone, the reason.
        counts_padding: Whether its code takes positions from the cache's length, which padding may change.
        rotary_switch: The length beyond which a ``longrope`` embedding changes, if a row can pass it.
        refills_at_switch: Whether a row that passes it while decoding is prefilled again.
    """

    vocabulary: int
    positions_skip_padding: bool
    generation_config: dict[str, Any]
    has_fixed_cache: bool = False
    has_windows: bool = False
    image_token: int | None = None
    key_lengths: bool | None = None
    max_length: int | None = None
    image_length: int | None = None
    image_inputs: tuple[str, ...] = ()
    needs_images: bool = False
    chats_by_tokenizer: bool = False
    why_no_images: str | None = None
    counts_padding: bool = False
    rotary_switch: int | None = None
    refills_at_switch: bool = False

    @property
    def takes_images(self) -> bool:
        return self.image_token is not None or bool(self.image_inputs)


@dataclass(frozen=True, eq=False)
class Artifact:
    """Named programs, with the report and whatever else is saved beside them.

    Attributes:
        language_model: Set if the main program is a decoding step with a KV cache.
        attachments: Named blobs, such as a tokenizer's files.
        libraries: For a loaded file, the versions that compiled it.
        file_name: For a loaded file, its name, which errors give.
        quantization: The state of a model from `quantize`. Saving turns it into attachments.
    """

    programs: Mapping[str, Program]
    report: Report
    language_model: LanguageModel | None = None
    attachments: Mapping[str, Any] = field(default_factory=dict)
    libraries: Mapping[str, str] | None = None
    file_name: str | None = None
    quantization: StateSnapshot | None = None

    @property
    def main(self) -> Program:
        return self.programs[MAIN]

    @property
    def engines(self) -> list[Engine]:
        """The engines of all programs. One that several programs share is listed once."""
        return list(dict.fromkeys(engine for program in self.programs.values() for engine in program.engines))

    def replace(self, **changes: Any) -> Artifact:
        return dataclasses.replace(self, **changes)

    def attach(self, attachments: Mapping[str, bytes]) -> Artifact:
        """Return a copy that has these attachments too."""
        return self.replace(attachments={**self.attachments, **attachments})

    def check_file(self) -> None:
        """Raise if the file that it maps has been overwritten."""
        for engine in self.engines:
            engine.check_file()

    def __getstate__(self) -> dict[str, Any]:
        self.check_file()
        # A mapped attachment can't be pickled.
        return vars(self) | {"attachments": {name: bytes(one) for name, one in self.attachments.items()}}

    def damaged(self, attachment: str) -> TrtQuantError:
        """Return the error for an attachment that can't be decoded."""
        return TrtQuantError(
            f"its attachment {attachment} can't be read",
            where=self.file_name,
            remedy="Upgrade trt-quant and transformers, or compile the model again.",
        )
