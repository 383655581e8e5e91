"""The model that Triton's Python backend runs, once for each instance."""

from __future__ import annotations

import functools
import json
import logging
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import triton_python_backend_utils as triton  # type: ignore[import-not-found]
from torch import Tensor

import trt_quant
from trt_quant.api.compiled import CompiledModule, artifact_of
from trt_quant.errors import TrtQuantError
from trt_quant.generation.runner import LanguageModelRunner
from trt_quant.serving import MODEL_FAILED
from trt_quant.serving.errors import QueueFull, Stopped
from trt_quant.serving.service import Service
from trt_quant.serving.triton.repository import FILE, GENERATION_INPUTS
from trt_quant.serving.triton.tensors import input_specs, named_outputs
from trt_quant.serving.warmup import get_ready

_POLL_SECONDS = 0.05

_logger = logging.getLogger(__name__)


class TritonPythonModel:
    def initialize(self, arguments: Mapping[str, str]) -> None:
        config = json.loads(arguments["model_config"])
        settings = {name: entry["string_value"] for name, entry in config["parameters"].items()}
        simulate = settings["simulate"] == "true"
        if arguments["model_instance_kind"] == "GPU":
            torch.cuda.set_device(int(arguments["model_instance_device_id"]))
        compiled = trt_quant.load(Path(arguments["model_repository"], arguments["model_version"], FILE))
        get_ready(compiled, simulate, settings.get("check_plan") != "false")
        is_language_model = artifact_of(compiled).language_model is not None
        self._model = (
            _Generating(compiled, simulate, settings) if is_language_model else _Computing(compiled, simulate)
        )

    def execute(self, requests: Sequence[Any]) -> list[Any] | None:
        return self._model.execute(requests)

    def finalize(self) -> None:
        if isinstance(self._model, _Generating):
            self._model.close()


class _Computing:
    """A model of tensors.

    Triton's dynamic batcher gathers the requests, and `Service` concatenates those that fit together.
    """

    def __init__(self, compiled: CompiledModule, simulate: bool) -> None:
        self._program, self._service = artifact_of(compiled).main, Service(compiled, simulate, 0)

    def execute(self, requests: Sequence[Any]) -> list[Any]:
        def tensors(request: Any) -> dict[str, Tensor]:
            found = {spec: _read(request, spec.name) for spec in input_specs(self._program)}
            return {spec.name: one if spec.min_shape else one.reshape(()) for spec, one in found.items()}

        results = self._service.run(dict(enumerate(map(tensors, requests))))
        return [self._response(results[index]) for index in range(len(requests))]

    def _response(self, result: Any) -> Any:
        if result.error is not None:
            return _error(result.error, triton.TritonError.INTERNAL if result.status == 500 else None)
        outputs = named_outputs(self._program, result.output)
        # Copies on the host, since Triton reads them after this call, and from another process.
        kept = {
            name: torch.atleast_1d(one).cpu().clone(memory_format=torch.contiguous_format)
            for name, one in outputs.items()
        }
        return triton.InferenceResponse([triton.Tensor.from_dlpack(name, one) for name, one in kept.items()])


class _Generating:
    """Text generation, streamed or whole."""

    def __init__(self, compiled: CompiledModule, simulate: bool, settings: Mapping[str, str]) -> None:
        from trt_quant.serving.scheduler import Scheduler

        _check_numpy()
        runner = LanguageModelRunner(artifact_of(compiled))
        self._scheduler = Scheduler(runner, simulate, int(settings["max_queue"]), int(settings["max_rows"]))
        self._open: dict[Any, Any] = {}
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def execute(self, requests: Sequence[Any]) -> None:
        for request in requests:
            sender = request.get_response_sender()
            try:
                job = self._job(request, sender)
                with self._lock:
                    self._scheduler.submit([job])
                    self._open[sender] = job
            except TrtQuantError as error:
                code = triton.TritonError.UNAVAILABLE if isinstance(error, QueueFull | Stopped) else None
                sender.send(_error(error, code), triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
            except Exception:  # Triton would send the traceback to the client.
                _logger.exception("A request could not be read")
                failure = _error(MODEL_FAILED, triton.TritonError.INTERNAL)
                sender.send(failure, triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    def close(self) -> None:
        self._closing.set()
        self._watcher.join()
        self._scheduler.close()

    def _job(self, request: Any, sender: Any) -> Any:
        from trt_quant.serving.triton.options import read_options

        given = {
            name: tensor.as_numpy().item()
            for name in GENERATION_INPUTS
            if (tensor := triton.get_input_tensor_by_name(request, name)) is not None
        }
        jobs, held = self._scheduler.jobs, None if given.get("stream") else list[Any]()
        return jobs.make(*read_options(jobs, given), functools.partial(self._send, sender, held))

    def _send(self, sender: Any, held: list[Any] | None, piece: Any) -> None:
        """Send a piece on, or if there is a list, hold it there until the last one."""
        if held is not None:
            held.append(piece)
            if piece.finish is None:
                return
        response = _generated(held or [piece])
        with self._lock:
            if sender in self._open:
                sender.send(response, triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL if piece.finish else 0)
                if piece.finish:
                    del self._open[sender]

    def _watch(self) -> None:
        """Drop cancelled requests, and end the process if the GPU fails."""
        while not self._closing.wait(_POLL_SECONDS):
            with self._lock:
                for sender in [sender for sender in self._open if sender.is_cancelled()]:
                    self._open.pop(sender).is_cancelled = True
                    error = _error("The request was cancelled.", triton.TritonError.CANCELLED)
                    sender.send(error, triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
            if self._scheduler.health.has_failed:
                self._scheduler.close()  # Its last act is to answer every request with an error.
                self._scheduler.health.exit_if_failed()


def _generated(pieces: Sequence[Any]) -> Any:
    if (last := pieces[-1]).finish == "error":
        return _error(last.refusal) if last.refusal else _error(MODEL_FAILED, triton.TritonError.INTERNAL)
    texts = {"text_output": "".join(piece.text for piece in pieces), "finish_reason": last.finish or ""}
    outputs = [_text_tensor(name, text) for name, text in texts.items()]
    if scores := [piece.score.logprob for piece in pieces if piece.score]:
        outputs.append(triton.Tensor("token_logprobs", np.array(scores, dtype=np.float32)))
    return triton.InferenceResponse(outputs)


def _check_numpy() -> None:
    """Text can only pass through NumPy, and a backend built for NumPy 1 garbles it under NumPy 2."""
    if triton.Tensor.from_dlpack("probe", torch.arange(2)).as_numpy().tolist() != [0, 1]:
        raise TrtQuantError(
            f"this Triton's Python backend cannot pass text with NumPy {np.__version__}",
            remedy="Run `pip install 'numpy<2'` in the server's environment.",
        )


def _read(request: Any, name: str) -> Tensor:
    # Through DLPack, which has BF16 and does not depend on the version of NumPy that Triton was built with.
    return torch.from_dlpack(triton.get_input_tensor_by_name(request, name)).clone()


def _text_tensor(name: str, text: str) -> Any:
    return triton.Tensor(name, np.array([text.encode()], dtype=object))


def _error(error: object, code: Any = None) -> Any:
    # Without `where` if that is a path on the server.
    message = str(error).rpartition(f"{FILE}: ")[2]
    return triton.InferenceResponse(
        error=triton.TritonError(message, triton.TritonError.INVALID_ARG if code is None else code)
    )
