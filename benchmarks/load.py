"""Loads ``trt-quant serve`` with many clients: ``python -m benchmarks.load FILE``.

Each answer is held against the one that its request gets alone. Some clients hang up on their stream.
The model needs a chat template.
"""

from __future__ import annotations

import asyncio
import contextlib
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

import openai
import psutil
import torch
import typer

_WORDS = ("The ferry", "Bees", "Prices rose", "No", "Two ships", "Rain fell", "At noon", "She said")
_SYSTEM = {"role": "system", "content": "Answer in few words, and never guess. " * 12}


def chat_fields(index: int) -> dict[str, Any]:
    """A third each have a schema, a tool that they must call, and neither. Each schema is its own."""
    number = {"type": "integer", "minimum": 100 * index, "maximum": 100 * index + 99}
    schema = {"type": "object", "properties": {"n": number}, "required": ["n"], "additionalProperties": False}
    tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
    return (
        {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}},
        {"tools": [tool], "tool_choice": "required", "parallel_tool_calls": False},
        {"max_tokens": 3 + index % 7},
    )[index % 3]


async def ask(client: openai.AsyncOpenAI, index: int, hangs_up: bool = False) -> str | None:
    prompt, is_streamed = f"{_WORDS[index % 8]} {index // 8}", hangs_up or index % 8 < 4
    asked: dict[str, Any] = {"model": "", "temperature": 0, "stream": is_streamed}
    if index % 4:
        messages = [_SYSTEM, {"role": "user", "content": prompt}]
        answer = await client.chat.completions.create(
            messages=messages, **{"max_tokens": 60} | asked | chat_fields(index)
        )
    else:
        answer = await client.completions.create(prompt=prompt, max_tokens=3 + index % 7, **asked)
    if not is_streamed:
        return text_of(answer.choices[0])
    async with answer:
        return None if hangs_up else "".join([text_of(part.choices[0]) async for part in answer])


def text_of(choice: Any) -> str:
    if (message := getattr(choice, "message", None) or getattr(choice, "delta", None)) is None:
        return choice.text
    return (message.content or "") + "".join(call.function.arguments for call in message.tool_calls or ())


async def load(address: str, server: psutil.Process, clients: int, rounds: int) -> int:
    direct = openai.DefaultAsyncHttpxClient(trust_env=False)
    client, wrong = openai.AsyncOpenAI(base_url=address, api_key="none", max_retries=0, http_client=direct), 0
    alone = [await ask(client, index) for index in range(clients)]
    print(f"{len(set(alone))} different answers to {clients} prompts")
    for round in range(rounds):
        started = time.perf_counter()
        quitters = [ask(client, index, hangs_up=True) for index in range(clients // 8)]
        answers = await asyncio.gather(
            *(ask(client, index) for index in range(clients)), *quitters, return_exceptions=True
        )
        lost = sum(isinstance(answer, BaseException) for answer in answers)
        mixed = sum(isinstance(one, str) and one != own for one, own in zip(answers, alone, strict=False))
        memory, seconds = server.memory_info().rss / 1e6, time.perf_counter() - started
        print(f"round {round + 1}: {lost} lost, {mixed} mixed, {memory:.1f} MB, {seconds:.1f} s", flush=True)
        wrong += lost + mixed
    return wrong


@contextlib.contextmanager
def served(file: str) -> Iterator[tuple[str, psutil.Process]]:
    """Yields the address of a server on loopback, and its process."""
    flags = ["--port", "0", *["--simulate"] * (not torch.cuda.is_available())]
    with subprocess.Popen(
        [sys.executable, "-m", "trt_quant", "serve", file, *flags], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            if not (line := server.stdout.readline()):
                raise typer.Exit(1)
            yield line.split()[-1], psutil.Process(server.pid)
        finally:
            server.terminate()


def main(file: str, clients: int = 64, rounds: int = 10) -> None:
    with served(file) as (address, server):
        wrong = asyncio.run(load(address, server, clients, rounds))
    raise typer.Exit(bool(wrong))


if __name__ == "__main__":
    typer.run(main)
