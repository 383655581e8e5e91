"""``trt-quant generate``."""

from __future__ import annotations

import re
from typing import Annotated

from typer import Option

import trt_quant
from trt_quant.cli import options
from trt_quant.cli.output import progress_on_stderr, show
from trt_quant.common.progress import Progress
from trt_quant.common.quiet import quiet
from trt_quant.errors import TrtQuantError


def generate(
    file: options.File,
    prompts: Annotated[
        list[str] | None,
        Option("--prompt", metavar="TEXT", help="A text to continue; repeat it for several."),
    ] = None,
    token_ids: Annotated[
        list[str] | None,
        Option(metavar="IDS", help="A prompt as token ids, such as 5,17,3, in place of --prompt."),
    ] = None,
    audio: Annotated[
        list[str] | None,
        Option(
            metavar="FILE", help="An audio file to transcribe, in place of --prompt; repeat it for several."
        ),
    ] = None,
    images: Annotated[
        list[str] | None,
        Option("--image", metavar="FILE", help="An image for the prompt; repeat it for several."),
    ] = None,
    language: Annotated[
        str | None, Option(metavar="CODE", help="The audio's language. The default is to detect it.")
    ] = None,
    max_new_tokens: Annotated[
        int | None, Option(min=1, help="The default is 64, within the compiled length.")
    ] = None,
    chat: Annotated[
        bool, Option("--chat", help="Put each prompt into the chat template, and print only the answer.")
    ] = False,
    simulate: Annotated[bool, Option("--simulate", help="Evaluate the network on the CPU.")] = False,
    sample: Annotated[
        bool | None,
        Option(
            "--sample/--greedy",
            help="The default is the model's, or sampling if one of the next three flags is given.",
            show_default=False,
        ),
    ] = None,
    temperature: Annotated[float | None, Option(min=0, help="0 is greedy.")] = None,
    top_k: Annotated[int | None, Option(min=0, help="Top-k sampling; 0 turns it off.")] = None,
    top_p: Annotated[float | None, Option(min=0, max=1, help="Nucleus (top-p) sampling.")] = None,
    seed: Annotated[
        int | None, Option(min=0, max=2**63 - 1, help="The random seed, for reproducible sampling.")
    ] = None,
    repetition_penalty: Annotated[
        float | None, Option(help="Above 1, repeated tokens are less likely.")
    ] = None,
    num_beams: Annotated[int | None, Option(min=1, help="The number of beams for beam search.")] = None,
    stop: Annotated[
        list[str] | None, Option(metavar="TEXT", help="Stop after this text; repeat it for several.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Continue or translate texts, or transcribe audio, with a compiled language model."""
    if sum(map(bool, (prompts, token_ids, audio))) != 1 or (chat and not prompts):
        raise TrtQuantError(
            "it needs prompts of one kind", remedy="Give --prompt, or --token-ids or --audio and no --chat."
        )
    given: list[str | list[int]] = [*(prompts or audio or ()), *map(_parse_ids, token_ids or ())]
    settings = {
        "max_new_tokens": max_new_tokens,
        "do_sample": sample,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "repetition_penalty": repetition_penalty,
        "num_beams": num_beams,
        "stop_strings": stop or None,
        **({"language": language} if language else {}),
    }
    progress = Progress()
    with progress_on_stderr():
        with progress.stage("load"):
            compiled = trt_quant.load(file)
        with progress.stage("generate"), quiet():
            import torch

            from trt_quant.api.compiled import artifact_of
            from trt_quant.generation.generate import Request
            from trt_quant.generation.runner import LanguageModelRunner

            runner = LanguageModelRunner(artifact_of(compiled))
            if bool(audio) != ("input_features" in runner.encoder_specs):
                takes, flag = ("no sounds", "--prompt") if audio else ("only sounds", "--audio")
                raise TrtQuantError(f"it takes {takes}", where=file, remedy=f"Give {flag}.")
            request = Request(runner, simulate, settings)
            torch.seed() if seed is None else torch.manual_seed(seed)
            completions = request.complete(given, chat, images or ())
    lines = [
        ("" if chat or runner.encoder_specs else done.prompt) + (done.text or "")
        if isinstance(done.prompt, str)
        else ",".join(map(str, done.token_ids if runner.encoder_specs else done.prompt + done.token_ids))
        for done in completions
    ]
    data = {
        "runtime": "simulator" if simulate else "tensorrt",
        "completions": [done._asdict() for done in completions],
    }
    show(data, "\n\n".join(lines).expandtabs(4), as_json=as_json)


def _parse_ids(text: str) -> list[int]:
    parts = re.split(r"\s*,\s*|\s+", text.strip().strip("[]").strip())
    if not all(re.fullmatch(r"[0-9]{1,10}", part) for part in parts):
        raise TrtQuantError(
            f"{text!r:.60} is no list of token ids", where="--token-ids", remedy="Write them as 5,17,3."
        )
    return [int(part) for part in parts]
