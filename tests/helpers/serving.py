"""Runs the application of ``trt-quant serve`` in a thread, on loopback, or its scheduler alone."""

import contextlib
import dataclasses
import queue
import socket
import threading
import time

import httpx
import openai
import torch
import uvicorn

from trt_quant.api.compiled import CompiledModule, artifact_of
from trt_quant.generation.encoding import Encoded
from trt_quant.generation.runner import LanguageModelRunner
from trt_quant.serving.jobs import Prompt
from trt_quant.serving.openai.app import ServerSettings, make_app
from trt_quant.serving.sampling import Sampling
from trt_quant.serving.scheduler import Scheduler


@contextlib.contextmanager
def serving(compiled, **settings):
    """Yields the server's address."""
    app = make_app(compiled, ServerSettings("tiny", simulate=not torch.cuda.is_available(), **settings))
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    with socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


def client_for(address, key="none"):
    return openai.OpenAI(
        base_url=f"{address}/v1",
        api_key=key,
        max_retries=0,
        http_client=openai.DefaultHttpxClient(trust_env=False),
    )


def plain_client(address):
    return httpx.Client(base_url=address, trust_env=False, timeout=120)


def metric(address, name):
    with plain_client(address) as client:
        lines = client.get("/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(name + " "))


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def configured(compiled, **config):
    """Return the model with more keys in its generation config."""
    artifact = artifact_of(compiled)
    model = artifact.language_model
    described = dataclasses.replace(model, generation_config=model.generation_config | config)
    return CompiledModule(artifact.replace(language_model=described))


@contextlib.contextmanager
def scheduling(compiled, rows=None):
    """Yields a function that submits prompts together, and returns each one's job and pieces.

    A prompt is its tokens, or a pair of those and its own sampling parameters.
    """
    scheduler = Scheduler(LanguageModelRunner(artifact_of(compiled)), not torch.cuda.is_available(), 64, rows)

    def run(*prompts, **sampling):
        asked = [one if isinstance(one, tuple) else (one, {}) for one in prompts]
        arrivals, pieces = [queue.Queue() for _ in prompts], [[] for _ in prompts]
        jobs = [
            scheduler.jobs.make(Prompt(Encoded(ids)), Sampling(**sampling | own), arrived.put)
            for (ids, own), arrived in zip(asked, arrivals, strict=True)
        ]
        scheduler.submit(jobs)
        for own, arrived in zip(pieces, arrivals, strict=True):
            while not (own and own[-1].finish):
                own.append(arrived.get(timeout=120))
        return list(zip(jobs, pieces, strict=True))

    try:
        yield run
    finally:
        scheduler.close()
