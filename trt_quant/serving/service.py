"""Dynamic batching: answers JSON requests with as few runs of the engine as their shapes allow."""

from __future__ import annotations

import dataclasses
import json
import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from trt_quant.api.compiled import CompiledModule, artifact_of
from trt_quant.errors import TrtQuantError
from trt_quant.generation.runner import entry_point
from trt_quant.runtime.program import Reference
from trt_quant.serving import MODEL_FAILED
from trt_quant.serving.batching import batching_of
from trt_quant.serving.health import Health
from trt_quant.signature.signature import TensorSpec

Tensors = Mapping[str, Tensor]

_logger = logging.getLogger(__name__)

_NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


class Answer(NamedTuple):
    """An HTTP status and body. `batch` is the number of requests that shared the engine's run."""

    status: int
    body: bytes
    batch: int = 1


class Result(NamedTuple):
    """A request's output, or its error with the HTTP status. `batch` is as for `Answer`."""

    output: Any = None
    batch: int = 1
    error: object = None
    status: int = 200


class Service:
    def __init__(self, compiled: CompiledModule, simulate: bool, max_response_bytes: int) -> None:
        artifact = artifact_of(compiled)
        self._signature = entry_point(artifact).signature
        self._call = compiled.simulate if simulate else compiled
        self._max_response_bytes, self._health = max_response_bytes, Health(simulate)
        self.specs = self._signature.tensor_specs
        known = {
            spec.name: spec
            for specs in (self.specs, *(e.outputs for e in compiled.engines))
            for spec in specs
        }
        outputs = {
            item.name: known.get(item.name)
            for item in artifact.main.body.outputs
            if isinstance(item, Reference)
        }
        batching = batching_of(
            self.specs, outputs, self._signature.rows_mix_at, bool(self._signature.profiles)
        )
        self.unbatched_reason = batching.unbatched_reason

    def run(self, requests: Mapping[int, Tensors]) -> dict[int, Result]:
        """Run each request. One that fails gets its error, which does not affect the others."""
        results, fitting = {}, {}
        for index, tensors in requests.items():
            try:
                self._signature.flatten((), self._signature.arguments_from(tensors))
                fitting[index] = tensors
            except TrtQuantError as error:
                results[index] = Result(error=error, status=400)
        for group in self._groups(fitting):
            results.update(zip(group, self._run_together([fitting[index] for index in group]), strict=True))
            # A kernel's error shows only when something waits for it.
            self._health.check()
            self._health.exit_if_failed()
        return results

    def answer(self, bodies: Sequence[Any]) -> list[Answer]:
        """Answer each request. A bad request gets an error, which does not affect the others."""
        answers, requests = {}, {}
        for index, body in enumerate(bodies):
            try:
                requests[index] = read_request(body, self.specs)
            except TrtQuantError as error:
                answers[index] = _refusal(400, error)
        for index, result in self.run(requests).items():
            is_good = result.error is None
            answers[index] = (
                self._as_answer(result.output, result.batch)
                if is_good
                else _refusal(result.status, result.error)
            )
        return [answers[index] for index in range(len(bodies))]

    def _groups(self, requests: Mapping[int, Tensors]) -> Iterator[list[int]]:
        """Group the requests that can share a run: their shapes must be equal but for the first dimension."""
        if self.unbatched_reason is not None:
            yield from ([index] for index in requests)
            return
        filling: dict[Any, list[int]] = defaultdict(list)
        for index, tensors in requests.items():
            shapes = tuple(tensor.shape[1:] for tensor in tensors.values())
            if (
                sum(_rows(requests[member]) for member in (*filling[shapes], index))
                > self.specs[0].max_shape[0]
            ):
                yield filling.pop(shapes)
            filling[shapes].append(index)
        yield from filling.values()

    def _run_together(self, requests: list[Tensors]) -> list[Result]:
        try:
            return [Result(output, len(requests)) for output in self._run(requests)]
        except Exception as error:
            if len(requests) > 1:
                return [result for request in requests for result in self._run_together([request])]
            # Such as a token beyond the vocabulary.
            if isinstance(error, TrtQuantError | IndexError):
                return [Result(error=error, status=422)]
            _logger.exception("The model failed on a request")
            return [Result(error=MODEL_FAILED, status=500)]

    def _run(self, requests: list[Tensors]) -> list[Any]:
        arguments_from = self._signature.arguments_from
        if len(requests) == 1:
            return [self._call(**arguments_from(requests[0]))]
        joined = {name: torch.cat([request[name] for request in requests]) for name in requests[0]}
        leaves, structure = pytree.tree_flatten(self._call(**arguments_from(joined)))
        rows = [_rows(request) for request in requests]
        pieces = [leaf.split(rows) if isinstance(leaf, Tensor) else [leaf] * len(rows) for leaf in leaves]
        return [structure.unflatten(own) for own in zip(*pieces, strict=True)]

    def _as_answer(self, output: Any, batch: int) -> Answer:
        # A number takes two bytes at least, so most that is too large is refused before it is written.
        count = sum(leaf.numel() for leaf in pytree.tree_leaves(output) if isinstance(leaf, Tensor))
        if (
            2 * count <= self._max_response_bytes
            and len(body := write_answer(output)) <= self._max_response_bytes
        ):
            return Answer(200, body, batch)
        error = TrtQuantError(
            f"the answer has {count} numbers, and would be longer than {self._max_response_bytes} bytes",
            remedy="Send less, or raise --max-response-bytes and TorchServe's max_response_size.",
        )
        return _refusal(413, error)


def _rows(tensors: Tensors) -> int:
    return len(next(iter(tensors.values())))


def _refusal(status: int, error: object) -> Answer:
    return Answer(status, json.dumps({"error": str(error)}).encode())


def read_request(body: Any, specs: Sequence[TensorSpec]) -> dict[str, Tensor]:
    """Parse a request into tensors.

    `body` maps each input's name to nested lists. For a model with one input it may be just the lists.
    """
    names = [spec.name for spec in specs]
    usage = f"Send a JSON object with nested lists for {', '.join(names)}."
    if isinstance(body, bytes | bytearray | str):
        try:
            body = json.loads(body.removeprefix("\ufeff") if isinstance(body, str) else body)
        except (ValueError, RecursionError) as error:
            raise TrtQuantError(f"the request is not JSON ({error})", remedy=usage) from None
    if isinstance(body, list) and len(specs) == 1:
        body = {names[0]: body}
    if not isinstance(body, dict) or sorted(body) != sorted(names):
        found = f"has the keys {list(body)!r:.200}" if isinstance(body, dict) else "is not a JSON object"
        raise TrtQuantError(f"the request {found}", remedy=usage)
    return {spec.name: _as_tensor(body[spec.name], spec) for spec in specs}


def _as_tensor(data: Any, spec: TensorSpec) -> Tensor:
    where, remedy = f"input {spec.name!r}", f"Send {spec.dtype} numbers in the shape {spec.describe_shape()}."
    shape, items = [], [data]
    for _ in spec.min_shape:
        if not all(type(item) is list and len(item) == len(items[0]) for item in items):
            raise TrtQuantError(
                "its lists are ragged, or not nested deeply enough", where=where, remedy=remedy
            )
        shape.append(len(items[0]) if items else 0)
        items = [inner for item in items for inner in item]
    is_float, is_bool = spec.dtype.is_floating_point, spec.dtype == torch.bool
    if not is_float:
        # Some clients write every number with a point. Beyond 2**53 it may have been rounded already.
        items = [int(n) if type(n) is float and n.is_integer() and abs(n) < 2**53 else n for n in items]
    allowed = {int, float} if is_float else {bool, int} if is_bool else {int}
    if foreign := set(map(type, items)) - allowed:
        raise TrtQuantError(
            f"it holds a {min(kind.__name__ for kind in foreign)}", where=where, remedy=remedy
        )
    try:
        exact = torch.tensor(items, dtype=torch.float64 if is_float else torch.int64).reshape(shape)
        tensor = exact.to(spec.dtype)
        fits = bool(tensor.double().isfinite().all()) if is_float else torch.equal(tensor.long(), exact)
    except (OverflowError, RuntimeError, ValueError):
        fits = False
    if not fits:
        raise TrtQuantError(f"a number is not finite, or outside {spec.dtype}", where=where, remedy=remedy)
    return tensor


def write_answer(output: Any) -> bytes:
    """Serialize the model's output as JSON, with its own structure and nested lists for tensors."""
    return json.dumps(_as_data(output), separators=(",", ":"), allow_nan=False).encode()


def _as_data(value: Any) -> Any:
    if isinstance(value, Tensor):
        is_finite = not value.is_floating_point() or value.double().isfinite().all()
        return value.tolist() if is_finite else _as_data(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return _NOT_FINITE[str(value)]
    if isinstance(value, Mapping):
        return {str(key): _as_data(item) for key, item in value.items()}
    if hasattr(value, "_asdict"):
        return _as_data(value._asdict())
    if dataclasses.is_dataclass(value):
        return _as_data({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
    return [_as_data(item) for item in value] if isinstance(value, list | tuple) else value
