"""Runs the command in this process, which has paid for the imports already."""

import contextlib
import io
import json
import re
from typing import NamedTuple

from trt_quant.cli import main

STAGE = re.compile(r"^\[ *\d+ s\] (.*)\n", re.MULTILINE)


class Result(NamedTuple):
    """`err` is standard error without the lines that name the `stages`."""

    code: int
    out: str
    err: str
    stages: list[str]


def run(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        code = main([str(argument) for argument in arguments])
    return Result(code, out.getvalue(), STAGE.sub("", err.getvalue()), STAGE.findall(err.getvalue()))


def run_json(*arguments):
    result = run(*arguments, "--json")
    assert result.code == 0, result
    return json.loads(result.out)


def error_of(*arguments):
    result = run(*arguments)
    assert (result.code, result.out) == (1, ""), result
    assert result.err.startswith("Error: ")
    return result.err
