"""Counts the work of the server: ``python -m benchmarks.serving FILE``.

The model needs a chat template, a fixed cache, and a length of at least 1,024.
"""

from __future__ import annotations

import itertools
import json
import threading
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import httpx
import torch
import typer
from torch.utils._python_dispatch import TorchDispatchMode

import trt_quant
from benchmarks.load import served
from trt_quant.api.compiled import artifact_of
from trt_quant.generation.encoding import Encoded
from trt_quant.generation.kv_cache import FixedCache
from trt_quant.generation.runner import LanguageModelRunner
from trt_quant.serving.jobs import Prompt
from trt_quant.serving.sampling import Sampler, Sampling, sample
from trt_quant.serving.scheduler import Scheduler

_QWEN_VOCABULARY = 151_936
_USER = {"role": "user", "content": "a"}
_SCHEMA = {"properties": {f"p{index}": {"type": "string"} for index in range(3700)}}
_TOOLS = [{"type": "function", "function": {"name": name, "parameters": _SCHEMA}} for name in "abcdefghij"]
_BAD_BODIES = {
    "empty messages": ("chat/completions", {"messages": [{}] * 340_000}),
    "a last message that is bad": ("chat/completions", {"messages": [_USER] * 4095 + [{}]}),
    "too many messages": ("chat/completions", {"messages": [_USER] * 34_000}),
    "many parts": (
        "chat/completions",
        {"messages": [_USER | {"content": [{"type": "text", "text": "a b"}] * 35_000}]},
    ),
    "a long message": ("chat/completions", {"messages": [_USER | {"content": "a b " * 260_000}]}),
    "unknown fields": ("chat/completions", {"messages": [_USER]} | dict.fromkeys(map(str, range(99_000)), 1)),
    "large tools": ("chat/completions", {"messages": [_USER], "tools": _TOOLS, "tool_choice": "required"}),
    "a last prompt that is long": ("completions", {"prompt": ["a b " * 200] * 250 + ["a b " * 200_000]}),
    "a long prompt": ("completions", {"prompt": "a b " * 260_000}),
    "many token ids": ("completions", {"prompt": [1] * 520_000}),
    "empty prompts": ("completions", {"prompt": [[]] * 340_000}),
    "many biases": ("completions", {"prompt": "a", "logit_bias": dict.fromkeys(map(str, range(80_000)), "")}),
}


def reuse(client: httpx.Client) -> Iterator[str]:
    def ask(name: str, *messages: dict[str, str]) -> tuple[str, dict[str, str]]:
        answer = client.post(
            "chat/completions", json={"messages": messages, "max_tokens": 8, "temperature": 0}
        ).json()
        whole, kept = (
            answer["usage"]["prompt_tokens"],
            answer["usage"]["prompt_tokens_details"]["cached_tokens"],
        )
        return f"{name}: {whole - kept} of {whole} tokens prefilled", answer["choices"][0]["message"]

    system = {"role": "system", "content": "Answer in few words, and never guess. " * 24}
    first, second = ({"role": "user", "content": text} for text in ("Where is Oslo?", "And Lima?"))
    line, answer = ask("a first turn", system, first)
    yield line
    yield ask("its next turn", system, first, answer, second)[0]
    yield ask("another chat with that system prompt", system, second)[0]


def refusals(client: httpx.Client, server: Any) -> Iterator[str]:
    for name, (route, body) in _BAD_BODIES.items():
        content, memory = json.dumps(body, separators=(",", ":")), server.memory_info().rss
        started = time.perf_counter()
        status = client.post(route, content=content, headers={"content-type": "application/json"}).status_code
        seconds, grown = time.perf_counter() - started, (server.memory_info().rss - memory) / 1e6
        yield f"{name}, {len(content)} bytes: status {status} in {seconds:.3f} s, {grown:+.0f} MB"


def longest_wait(file: str) -> str:
    """Count the engine's calls between two tokens of a stream, while the longest prompt arrives."""
    runner, widths, done = LanguageModelRunner(artifact_of(trt_quant.load(file))), [], threading.Semaphore(0)
    launcher, scheduler = FixedCache._launcher, Scheduler(runner, not torch.cuda.is_available(), 2)

    def counting(cache: FixedCache, arguments: Any, wanted: Any) -> Any:
        launch = launcher(cache, arguments, wanted)
        return lambda: widths.append(arguments["input_ids"].shape[1]) or launch()

    def job(length: int, count: int) -> Any:
        asked = Sampling(count, ignore_eos=True)
        return scheduler.jobs.make(
            Prompt(Encoded([length % 99] * length)), asked, lambda piece: piece.finish and done.release()
        )

    with mock.patch.object(FixedCache, "_launcher", counting):
        scheduler.submit([job(2, runner.max_length // 16), job(runner.max_length - 1, 1)])
        done.acquire(), done.acquire()
    scheduler.close()
    waits = [len(list(run)) for is_chunk, run in itertools.groupby(widths, lambda n: n > 1) if is_chunk]
    return f"the longest prompt: {sum(waits) - 1} chunks, of which a stream waits for {max(waits)}"


class _Counting(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.count += any(getattr(one, "shape", ())[-1:] >= (_QWEN_VOCABULARY,) for one in (*args, result))
        return result


def sampling(rows: int) -> str:
    """Sample as Qwen2.5's generation config says."""
    config = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}
    logits = torch.randn(rows, _QWEN_VOCABULARY, device="cuda" if torch.cuda.is_available() else "cpu")
    samplers = [Sampler(Sampling(), config, range(999), device=logits.device) for _ in range(rows)]
    with _Counting() as counted:
        sample(logits, samplers)
    started = time.perf_counter()
    for _ in range(10):
        sample(logits, samplers)
    each = (time.perf_counter() - started) * 100 / rows
    return f"sampling {rows} rows: {counted.count} operators, {each:.2f} ms a row on {logits.device}"


def main(file: str) -> None:
    with (
        served(file) as (address, server),
        httpx.Client(base_url=address, trust_env=False, timeout=None) as client,
    ):
        print(*reuse(client), *refusals(client, server), sep="\n")
    print(longest_wait(file), sampling(1), sampling(64), sep="\n")


if __name__ == "__main__":
    typer.run(main)
