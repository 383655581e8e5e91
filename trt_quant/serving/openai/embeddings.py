"""``/v1/embeddings``: turns texts into the vectors of a compiled embedding model."""

from __future__ import annotations

import asyncio
import base64
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from fastapi import APIRouter, Request
from starlette.concurrency import run_in_threadpool
from starlette.responses import JSONResponse, Response
from torch import Tensor

from trt_quant.api.compiled import CompiledModule, artifact_of
from trt_quant.errors import TrtQuantError
from trt_quant.generation.preprocessors import unpack_tokenizer
from trt_quant.serving.batching import why_rows_interact
from trt_quant.serving.errors import QueueFull
from trt_quant.serving.openai.middleware import Metrics
from trt_quant.serving.openai.schemas import EmbeddingRequest, each_input

_INPUTS = {"input_ids", "attention_mask", "token_type_ids"}
_VECTORS = ("sentence_embedding", "text_embeds")


class Embedder:
    """Runs a model that takes tokens, and returns one vector for each text."""

    def __init__(self, compiled: CompiledModule, simulate: bool) -> None:
        artifact = artifact_of(compiled)
        self._signature, self._call = artifact.main.signature, compiled.simulate if simulate else compiled
        self._specs: dict[str, Any] = {
            spec.name: spec for spec in self._signature.inputs if spec.name in _INPUTS
        }
        self.tokenizer = unpack_tokenizer(artifact)
        result = self._signature.unflatten(range(self._signature.output_structure.num_leaves))
        self._key = next((key for key in _VECTORS if isinstance(result, Mapping) and key in result), None)
        takes_tokens = "input_ids" in self._specs and self._signature.arguments.keys() <= _INPUTS
        if self.tokenizer is None or self._key is None or not takes_tokens:
            raise TrtQuantError(
                "it is neither a language model with a cache, nor an embedding model with its tokenizer",
                where=artifact.file_name,
                remedy="Run `trt-quant compile` on a language model or a sentence-transformers checkpoint, "
                "or serve this file with `trt-quant package`.",
            )
        tokens = self._specs["input_ids"]
        (self._least_rows, self._shortest), (most_rows, self.max_length) = tokens.min_shape, tokens.max_shape
        # Without a mask, or where rows mix, a text's vector would depend on its neighbours.
        can_join = "attention_mask" in self._specs and why_rows_interact(self._signature.rows_mix_at) is None
        self._rows = most_rows if can_join else 1

    def check(self, tokens: Sequence[int]) -> None:
        shortest = 1 if "attention_mask" in self._specs else self._shortest
        if not shortest <= len(tokens) <= self.max_length:
            raise TrtQuantError(
                f"an input has {len(tokens)} tokens, but the model takes {shortest} to {self.max_length}",
                remedy="Cut it into shorter texts.",
            )
        rows = self._signature.table_rows.get("input_ids", 2**63)
        if not all(0 <= token < rows for token in tokens):
            raise TrtQuantError(
                "an input has a token outside the vocabulary", remedy="Use the model's own tokenizer."
            )

    def embed(self, texts: Sequence[list[int]]) -> Tensor:
        return torch.cat(
            [self._batch(texts[start : start + self._rows]) for start in range(0, len(texts), self._rows)]
        )

    def _batch(self, texts: Sequence[list[int]]) -> Tensor:
        rows = [*texts, *[texts[0]] * (self._least_rows - len(texts))]
        width, padding = max(self._shortest, *map(len, rows)), self.tokenizer.pad_token_id or 0
        ids = torch.tensor([row + [padding] * (width - len(row)) for row in rows])
        mask = torch.arange(width) < torch.tensor([len(row) for row in rows])[:, None]
        given = {"input_ids": ids, "attention_mask": mask, "token_type_ids": torch.zeros_like(ids)}
        result = self._call(**{name: given[name].to(spec.dtype) for name, spec in self._specs.items()})
        return result[self._key][: len(texts)].float().cpu()


class Turns:
    """Lets one request at a time run the engine, and counts those that wait."""

    def __init__(self, max_waiting: int) -> None:
        self.lock, self.max_waiting, self.admitted = asyncio.Lock(), max_waiting, 0

    @property
    def running(self) -> int:
        return int(self.lock.locked())

    @property
    def waiting(self) -> int:
        return self.admitted - self.running


def embedding_routes(embedder: Embedder, turns: Turns, name: str, metrics: Metrics) -> APIRouter:
    router = APIRouter()

    def tokens_of(asked: EmbeddingRequest) -> list[list[int]]:
        rows = [
            embedder.tokenizer(one).input_ids if isinstance(one, str) else one
            for one in each_input(asked.input)
        ]
        for row in rows:
            embedder.check(row)
        return rows

    @router.post("/v1/embeddings")
    async def embed(asked: EmbeddingRequest, request: Request) -> Response:
        rows = await run_in_threadpool(tokens_of, asked)
        if turns.admitted > turns.max_waiting:
            raise QueueFull
        turns.admitted += 1
        try:
            async with turns.lock:
                if await request.is_disconnected():
                    return Response(status_code=499)
                vectors = await run_in_threadpool(embedder.embed, rows)
        finally:
            turns.admitted -= 1

        def encoded(vector: Any) -> Any:
            is_text = asked.encoding_format == "base64"
            return (
                base64.b64encode(vector.numpy().astype("<f4").tobytes()).decode()
                if is_text
                else vector.tolist()
            )

        count = sum(map(len, rows))
        metrics.tokens.labels("prompt").inc(count)
        data = [
            {"object": "embedding", "index": n, "embedding": encoded(one)} for n, one in enumerate(vectors)
        ]
        usage = {"prompt_tokens": count, "total_tokens": count}
        return JSONResponse({"object": "list", "data": data, "model": name, "usage": usage})

    return router
