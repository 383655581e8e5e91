"""What a terminal gets fits one screen, however large the model, and the whole tables are still there."""

import dataclasses
import io
import logging

import pytest
from rich.console import Console

from trt_quant.cli.output import progress_on_stderr, show
from trt_quant.common.progress import Progress, track
from trt_quant.report import Advice, Fallback, LayerReport, Report
from trt_quant.report.verification import LayerCheck, Verification

PROJECTIONS = [*(f"self_attn.{x}_proj" for x in "qkvo"), *(f"mlp.{x}_proj" for x in ("gate", "up", "down"))]
LLAMA = [*(f"model.layers.{block}.{name}" for block in range(32) for name in PROJECTIONS), "lm_head"]
UNET = [f"down_blocks.{a}.part_{b}.{c}.conv" for a in range(4) for b in range(30) for c in range(3)]


def layer(name, weight="int4 in blocks of 128", mode="weight_only", reason=None):
    return LayerReport(name, "linear", mode, reason, "float16", weight, 100, 100, input_type="float16")


def report_of(layers, **more):
    report = Report(["checkpoint"], "TensorRT-RTX 1.6", ["sm89"], layers, [], [], [], 1, 10**9, 10**9, {})
    return dataclasses.replace(report, **more)


class Terminal(io.StringIO):
    def isatty(self):
        return True


def on_a_terminal(renderable):
    Console(file=(stream := io.StringIO()), width=80).print(renderable)
    return [" ".join(line.split()) for line in stream.getvalue().splitlines()]


def test_a_repeated_block_stands_once_with_its_count():
    report = report_of([*map(layer, LLAMA)])
    lines = on_a_terminal(report)
    assert lines[2:11] == [
        "model.layers.* (32 blocks)",
        *(f"{name} 32 float16 int4 in blocks of 128 weight_only" for name in PROJECTIONS),
        "lm_head 1 float16 int4 in blocks of 128 weight_only",
    ]
    assert len(lines) <= 24
    assert [line.split()[0] for line in str(report.details()).splitlines()[2 : 2 + len(LLAMA)]] == LLAMA


def test_a_layer_that_differs_from_its_block_is_not_hidden():
    layers = [*map(layer, LLAMA)]
    layers[7] = layer(LLAMA[7], "int8 per channel", "emulated", "there is no such kernel")
    lines = on_a_terminal(report_of(layers))
    assert "self_attn.q_proj 31 float16 int4 in blocks of 128 weight_only" in lines
    assert "self_attn.q_proj 1 float16 int8 per channel emulated (1)" in lines
    assert "(1) there is no such kernel" in lines


def test_layers_whose_inputs_differ_only_in_granularity_have_their_own_rows():
    formats = ["int8 per tensor", "int8 per token", "int8 per token"]
    layers = [
        dataclasses.replace(layer(f"layers.{n}.fc", "int8", "native"), input_type="int8", input_format=given)
        for n, given in enumerate(formats)
    ]
    assert on_a_terminal(report_of(layers))[3:5] == [
        "fc 1 int8 per tensor int8 native",
        "fc 2 int8 per token int8 native",
    ]


def test_a_wildcard_stands_only_for_a_blocks_index_and_has_a_count():
    def names_in_advice(*names):
        advice = [Advice(name, "kind", 0.5, "Problem.", "Change it.") for name in names]
        return on_a_terminal(report_of([], advice=advice))[-3].removeprefix("100.0% ")

    assert names_in_advice("fc1.weight", "fc2.weight") == "fc1.weight, fc2.weight"
    assert names_in_advice("layers.3.mlp", "layers.7.mlp") == "layers.*.mlp (x2)"


def test_a_single_odd_layer_of_an_irregular_model_is_named():
    layers = [*map(layer, UNET), layer("stem", mode="emulated", reason="it is narrow")]
    assert "stem 1 float16 int4 in blocks of 128 emulated (1)" in on_a_terminal(report_of(layers))


def test_a_narrow_terminal_loses_no_character():
    report = report_of([layer("model.layers.0.self_attn.o_proj.base"), layer("long_" * 20)])
    for renderable in (report, report.details()):
        assert "".join(on_a_terminal(renderable)).count("_") == str(renderable).count("_")


def test_the_command_breaks_no_name_of_a_whole_table(monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    monkeypatch.setattr("sys.stdout", terminal := Terminal())
    show({}, report_of([*map(layer, LLAMA)]).details(), as_json=False)
    assert [line.split()[0] for line in terminal.getvalue().splitlines()[2 : 2 + len(LLAMA)]] == LLAMA


def test_an_irregular_model_with_many_problems_fits_a_screen():
    report = report_of(
        [*map(layer, UNET)],
        advice=[Advice(name, "kind", 0.01, f"Problem {n % 9}.", "Change it.") for n, name in enumerate(UNET)],
        fallbacks=[Fallback("head", f"aten.operator_{n}", f"reason {n}") for n in range(50)],
        unused_quantizers=UNET,
    )
    lines = on_a_terminal(report)
    assert f"linear layers {len(UNET)} float16 int4 in blocks of 128 weight_only" in lines
    assert {"... and 6 more", "... and 47 more"} <= set(lines)
    assert len(lines) <= 30
    details = str(report.details())
    assert all(text in details for text in ("aten.operator_49", "Problem 8.", UNET[-1]))


@pytest.mark.parametrize("failing", [0, 1, len(LLAMA)])
def test_a_verification_shows_what_failed(failing):
    checks = [LayerCheck(name, "matmul", 20 if n < failing else 90, 55) for n, name in enumerate(LLAMA)]
    verification = Verification(checks, [])
    text = "\n".join(on_a_terminal(verification))
    assert (text.count("FAILED"), "passed" in text) == (min(failing, 10), not failing)
    assert len(text.splitlines()) <= 24
    details = str(verification.details())
    assert details.count("FAILED") == failing
    assert [line.split()[0] for line in details.splitlines()[2 : 2 + len(LLAMA)]] == LLAMA


def run_stages():
    progress = Progress()
    for name in ("export", "lower", "lower", "build"):
        with progress.stage(name):
            assert list(track(progress, "abc", "block")) == ["a", "b", "c"]


def test_a_pipe_gets_a_line_for_each_stage_from_the_command_only(capsys):
    with progress_on_stderr():
        run_stages()
    assert [line.partition(" s] ")[2] for line in capsys.readouterr().err.splitlines()] == [
        "export",
        "lower",
        "build",
    ]
    run_stages()
    assert capsys.readouterr().err == ""


def test_what_the_user_prints_into_a_file_stays_there_while_a_bar_shows(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr", Terminal())
    monkeypatch.setattr("sys.stdout", file := io.StringIO())
    with Progress().stage("choose"):
        print("score 0.9")
    assert file.getvalue() == "score 0.9\n"


def test_a_terminal_gets_a_bar_and_no_lines(monkeypatch, caplog):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    with caplog.at_level(logging.INFO, "trt_quant"):
        run_stages()
    assert ("build" in terminal.getvalue(), caplog.records) == (True, [])
