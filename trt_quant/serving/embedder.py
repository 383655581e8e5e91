"""Runs a compiled embedding model on texts or token ids."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trt_quant.api.compiled import CompiledModule, artifact_of
from trt_quant.checkpoints.sentence_settings import ATTACHMENT, SentenceSettings
from trt_quant.checkpoints.sentence_tokens import SentenceTokenizer, Tokens
from trt_quant.common.quiet import warn
from trt_quant.errors import TrtQuantError
from trt_quant.generation.preprocessors import unpack_tokenizer
from trt_quant.serving.batching import why_rows_interact
from trt_quant.serving.errors import BadField
from trt_quant.serving.health import Health

_INPUTS = {"input_ids", "attention_mask", "token_type_ids"}
_VECTORS = ("sentence_embedding", "text_embeds")


class Embedder:
    """Runs a model that takes tokens, and returns one vector for each text."""

    def __init__(self, compiled: CompiledModule, simulate: bool) -> None:
        artifact, self.health = artifact_of(compiled), Health(simulate)
        signature, self._call = artifact.main.signature, compiled.simulate if simulate else compiled
        self._specs: dict[str, Any] = {spec.name: spec for spec in signature.inputs if spec.name in _INPUTS}
        tokenizer = unpack_tokenizer(artifact)
        result = signature.unflatten(range(signature.output_structure.num_leaves))
        self._key = next((key for key in _VECTORS if isinstance(result, Mapping) and key in result), None)
        takes_tokens = "input_ids" in self._specs and signature.arguments.keys() <= _INPUTS
        if tokenizer is None or self._key is None or not takes_tokens:
            raise TrtQuantError(
                "it is neither a language model with a cache, nor an embedding model with its tokenizer",
                where=artifact.file_name,
                remedy="Run `trt-quant compile` on a language model or a sentence-transformers checkpoint, "
                "or serve this file with `trt-quant package`.",
            )
        tokens, has_mask = self._specs["input_ids"], "attention_mask" in self._specs
        (self._least_rows, self._least_width), (most_rows, most_width) = tokens.min_shape, tokens.max_shape
        # Without a mask, or where rows mix, a text's vector would depend on its neighbours.
        self._rows = most_rows if has_mask and why_rows_interact(signature.rows_mix_at) is None else 1
        self._padding = tokenizer.pad_token_id or 0
        self._vocabulary = signature.table_rows.get("input_ids", len(tokenizer))
        has_settings = ATTACHMENT in artifact.attachments
        self._lacks_settings = self._key == "sentence_embedding" and not has_settings
        try:
            self._settings = (
                SentenceSettings.unpack(artifact.attachments) if has_settings else SentenceSettings()
            )
            self._shortest = max(self._settings.skipped_tokens + 1, 1 if has_mask else self._least_width)
            self._longest = min(self._settings.max_length or most_width, most_width)
            self._tokenize = SentenceTokenizer(tokenizer, self._settings, most_width)
            trial = self._tokenize("a")
        except Exception as error:  # A template may raise anything.
            raise artifact.damaged(ATTACHMENT) from error
        self._width = self._run([Tokens([self._padding], [0])]).shape[1]
        self._warn(artifact.file_name or "the model", trial)

    def _warn(self, name: str, trial: Tokens) -> None:
        if self._lacks_settings:
            warn(
                f"{name} is from an earlier release, and lacks the checkpoint's prompt, casing and length. "
                "Its vectors may differ from those of SentenceTransformer.encode, so compile it again."
            )
        if self._settings.ignored:
            warn(self._settings.warning())
        if any(trial.types) and "token_type_ids" not in self._specs:
            warn(f"{name} takes no token_type_ids, though its tokenizer makes them. Add them with --input.")

    def tokens_of(self, inputs: Sequence[str | list[int]]) -> list[Tokens]:
        """Token ids are the model's whole input, so they get no prompt, and are never cut."""
        found = {}
        # The longest first, so that a refusal costs little.
        for index in sorted(range(len(inputs)), key=lambda index: -len(inputs[index])):
            one = inputs[index]
            found[index] = self._tokenize(one) if isinstance(one, str) else Tokens(one, [0] * len(one))
            self._check(found[index].ids, index)
        return [found[index] for index in range(len(inputs))]

    def _check(self, ids: list[int], index: int) -> None:
        if len(ids) > self._longest:
            own = self._settings.max_length or 0
            longer = f", or compile the model with a --length of up to {own}" if own > self._longest else ""
            raise BadField(
                "input",
                f"item {index} has more than the {self._longest} tokens that the model takes",
                remedy=f"Cut it into shorter texts{longer}.",
                code="context_length_exceeded",
            )
        if len(ids) < self._shortest:
            cause = f"item {index} has {len(ids)} tokens, but the model takes at least {self._shortest}"
            raise BadField("input", cause, remedy="Send a longer text.")
        if min(ids) < 0 or max(ids) >= self._vocabulary:
            cause = f"item {index} has a token outside the vocabulary of {self._vocabulary}"
            raise BadField("input", cause, remedy="Send texts, or use the model's own tokenizer.")

    def check_dimensions(self, dimensions: int | None) -> None:
        if dimensions and dimensions > self._width:
            cause = f"it is {dimensions}, but the model's vectors have {self._width}"
            raise BadField("dimensions", cause, remedy=f"Ask for at most {self._width}.")
        if dimensions and dimensions < self._width and self._lacks_settings:
            cause = "the model's file does not say whether shortened vectors are to be normalized"
            raise BadField("dimensions", cause, remedy="Leave it out, or compile the model again.")

    def batches(self, rows: Sequence[Tokens]) -> list[list[int]]:
        """Return the indices for each call of `embed`. Rows of like lengths go together, to pad little."""
        order = sorted(range(len(rows)), key=lambda index: len(rows[index].ids))
        return [order[start : start + self._rows] for start in range(0, len(order), self._rows)]

    def embed(self, rows: Sequence[Tokens], dimensions: int | None = None) -> Tensor:
        """The rows have been checked, so a failure is the server's, and no `TrtQuantError`."""
        try:
            vectors = self._run(rows)[:, :dimensions]
        except Exception as error:
            self.health.check()
            raise RuntimeError(str(error)) from error
        if not vectors.isfinite().all():
            raise RuntimeError("the model returned a vector that is not finite")
        return F.normalize(vectors) if dimensions and self._settings.normalizes else vectors

    def _run(self, rows: Sequence[Tokens]) -> Tensor:
        filled = [*rows, *[rows[0]] * (self._least_rows - len(rows))]
        width = max(self._least_width, *(len(row.ids) for row in filled))

        # On the right, whatever the tokenizer's side: each text then has the positions that it has alone.
        def padded(lists: list[list[int]], value: int) -> Tensor:
            return torch.tensor([one + [value] * (width - len(one)) for one in lists])

        given = {
            "input_ids": padded([row.ids for row in filled], self._padding),
            "token_type_ids": padded([row.types for row in filled], 0),
            "attention_mask": torch.arange(width) < torch.tensor([len(row.ids) for row in filled])[:, None],
        }
        result = self._call(**{name: given[name].to(spec.dtype) for name, spec in self._specs.items()})
        return result[self._key][: len(rows)].float().cpu()
