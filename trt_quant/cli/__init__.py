"""The ``trt-quant`` command. Each command has a file, which imports torch only once it needs it."""

from __future__ import annotations

import atexit
import gc
import os
from collections.abc import Sequence
from typing import Annotated

import typer

from trt_quant.cli import (
    bench,
    compile,
    doctor,
    evaluate,
    export,
    generate,
    inspect,
    package,
    quantize,
    serve,
    verify,
)
from trt_quant.cli.output import reporting_errors
from trt_quant.common import installed

_COMMANDS = (
    compile.compile,
    quantize.quantize,
    inspect.inspect,
    verify.verify,
    evaluate.evaluate,
    generate.generate,
    bench.bench,
    export.export,
    package.package,
    serve.serve,
    doctor.doctor,
)

app = typer.Typer(
    help="Compile quantized PyTorch models to TensorRT engines that stay quantized.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in _COMMANDS:
    app.command()(reporting_errors(_command))


def _show_version(asked: bool) -> None:
    if asked:
        print(f"trt-quant {installed.version_of('trt-quant')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit code: 1 for an error or a failed check, 2 for wrong usage."""
    # torch then asks Linux for huge pages. Work on large weights is mostly page faults otherwise.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # At exit, Python would otherwise spend seconds collecting the objects of torch and transformers.
    atexit.register(gc.freeze)
    try:
        app(arguments, prog_name="trt-quant")
    except SystemExit as ending:
        return int(ending.code or 0)
    return 0
