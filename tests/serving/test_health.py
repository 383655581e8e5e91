"""After a CUDA error that lasts, a server says so and ends. After one that passes, it goes on."""

import os
import queue
import socket
import threading

import openai
import pytest
import torch

import trt_quant
from tests.helpers.cli import run
from tests.helpers.fake_gpu import fake_gpu
from tests.helpers.language_models import pair
from tests.helpers.serving import client_for, plain_client, serving
from tests.helpers.support import mlp
from trt_quant.serving.service import Service


def fail(*_):
    raise RuntimeError("CUDA error: an illegal memory access was encountered")


@pytest.fixture
def gpu():
    pair("llama")
    with fake_gpu() as gpu:
        yield gpu


def test_health_fails_only_if_the_gpu_has(gpu):
    with serving(gpu.know(pair("llama")[1]), check_plan=False) as address, plain_client(address) as client:

        def statuses():
            answer = client.post("/v1/completions", json={"prompt": "a", "max_tokens": 2})
            return answer.status_code, client.get("/health").status_code

        works, gpu.fault = gpu.fault, fail
        assert statuses() == (500, 200)
        gpu.fault = works
        assert statuses() == (200, 200)
        gpu.fault = torch.cuda.synchronize = fail
        assert [statuses(), statuses()] == [(500, 503), (503, 503)]


def test_the_command_exits(gpu, monkeypatch):
    monkeypatch.setattr(trt_quant, "load", lambda _: gpu.know(pair("llama")[1]))
    ports, listen = queue.Queue(), socket.socket.listen
    monkeypatch.setattr(
        socket.socket, "listen", lambda one, *rest: listen(one, *rest) or ports.put(one.getsockname()[1])
    )

    def ask():
        client = client_for(f"http://127.0.0.1:{ports.get(timeout=60)}")
        gpu.fault = torch.cuda.synchronize = fail
        with pytest.raises(openai.InternalServerError):
            client.completions.create(model="", prompt="a")

    (asking := threading.Thread(target=ask)).start()
    result = run("serve", "m.trtq", "--port", "0", "--no-check-plan")
    asking.join()
    assert (result.code, "Start the server again" in result.err) == (1, True)


def test_a_worker_of_torchserve_or_triton_exits(monkeypatch):
    compiled, exits = trt_quant.compile(mlp(4, 4), [torch.ones(1, 4)], target="sm120"), []
    monkeypatch.setattr(os, "_exit", exits.append)
    with fake_gpu() as gpu:
        service, gpu.fault = Service(gpu.know(compiled), False, 999), fail
        assert (service.answer([[[1, 2, 3, 4]]])[0].status, exits) == (500, [])
        torch.cuda.synchronize = fail
        service.answer([[[1, 2, 3, 4]]])
    assert exits == [1]
