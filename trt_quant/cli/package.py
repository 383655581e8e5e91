"""``trt-quant package``."""

from __future__ import annotations

import enum
import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from trt_quant.cli import options
from trt_quant.cli.output import progress_on_stderr, show
from trt_quant.common.progress import Progress
from trt_quant.errors import TrtQuantError
from trt_quant.serving import torchserve
from trt_quant.serving.packaging import PackageOptions
from trt_quant.serving.torchserve import RECIPES, RESPONSE_LIMIT, HandlerSettings
from trt_quant.serving.triton import repository


class Server(enum.StrEnum):
    torchserve = "torchserve"
    triton = "triton"


def package(
    file: Annotated[
        str,
        Argument(metavar="FILE", help="A saved engine; with --torchao, a checkpoint's folder or a Hub name."),
    ],
    server: Annotated[Server, Option("--for", help="The server to package for.")],
    output: Annotated[str, Option("--output", "-o", metavar="DIR", help="The model store or repository.")],
    name: Annotated[
        str | None, Option(help="The model's name on the server. The default is the file's.")
    ] = None,
    max_batch: Annotated[
        int | None, Option(min=1, help="The largest dynamic batch. The default is the engine's largest.")
    ] = None,
    max_delay_ms: Annotated[int, Option(min=0, max=60_000, help="How long to wait for a batch to fill.")] = 5,
    simulate: Annotated[bool, Option("--simulate", help="Answer with the CPU simulator, for tests.")] = False,
    instances: Annotated[
        int, Option(min=1, max=64, help="Triton: how many instances to run on each GPU.")
    ] = 1,
    max_response_bytes: Annotated[
        int, Option(min=1024, help="TorchServe: its max_response_size, beyond which a request is refused.")
    ] = RESPONSE_LIMIT,
    torchao: Annotated[
        str | None,
        Option(
            metavar="RECIPE",
            help=f"TorchServe: quantize and compile at start-up. One of {', '.join(RECIPES)}.",
        ),
    ] = None,
    target: options.Target = None,
    batch: options.Batch = None,
    length: options.Length = None,
    image_size: options.ImageSize = None,
    inputs: options.Inputs = None,
    dtype: options.Dtype = None,
    as_json: options.AsJson = False,
) -> None:
    """Package an engine for TorchServe or Triton Inference Server."""
    stem = Path(file).resolve().name if torchao else Path(file).stem
    asked = PackageOptions(
        name or re.sub(r"[^A-Za-z0-9_.-]+", "_", stem).strip("_.-") or "model",
        max_batch,
        max_delay_ms,
        instances,
    )
    settings = HandlerSettings(
        simulate=simulate,
        max_response_bytes=max_response_bytes,
        torchao=torchao,
        target=target or None,
        batch=batch,
        length=length,
        image_size=image_size,
        inputs=inputs or None,
        dtype=dtype,
    )
    with progress_on_stderr(), Progress().stage("package"):
        if server is Server.torchserve:
            if instances > 1:
                raise TrtQuantError("--instances applies to Triton only", remedy="Leave it out.")
            result = torchserve.package(file, output, asked, settings)
        elif given := [name for name in settings.given() if name != "simulate"]:
            flag = "--" + given[0].replace("inputs", "input").replace("_", "-")
            raise TrtQuantError(f"{flag} applies to TorchServe only", remedy="Leave it out.")
        else:
            result = repository.package(file, output, asked, simulate)
    batching = (
        f"Requests are gathered into batches of up to {result.max_batch}."
        if result.unbatched_reason is None
        else f"Requests run one by one: {result.unbatched_reason}."
    )
    lines = [*(f"Wrote {path}" for path in result.files), batching, f"Serve it with: {result.command}"]
    show(vars(result), *lines, as_json=as_json)
