"""A sample of the sweep over architectures."""

import json

import pytest

from benchmarks.sweep.__main__ import main
from benchmarks.sweep.checkpoint import run_checkpoint
from benchmarks.sweep.generation import run_generation
from benchmarks.sweep.table import as_markdown, share_that_passes
from benchmarks.sweep.trial import PASSED, Outcome, Result, run_case


def test_only_what_export_takes_is_counted():
    outcomes = [
        Outcome.ONE_ENGINE,
        Outcome.CRASHED,
        Outcome.OUT_OF_TIME,
        Outcome.NOT_EXPORTABLE,
        Outcome.NO_MODEL,
    ]
    assert share_that_passes([Result("causal/any", outcome) for outcome in outcomes]) == (1, 3)


def test_the_generation_table_groups_refusals_and_guesses_no_engine():
    generation = [
        run_generation("causal/xlnet", "sm89"),
        run_generation("causal/blt", "sm89"),
        Result("causal/llama", Outcome.FIXED_CACHE, check="generation"),
        Result("causal/marian", Outcome.GROWING_CACHE, check="generation"),
    ]
    engines = [Result(f"causal/{name}", Outcome.ONE_ENGINE) for name in ("llama", "xlnet")]
    table = as_markdown(generation + engines, "generation")
    assert "Of the 3 models that transformers generates with, 2 (66.7%)" in table
    assert "Of the 2 among them that compile as plain engines, 1 (50.0%)" in table
    assert "For 1 of them, the results lack the `engine` check" in table
    assert "| no small model | 1 | blt |" in table
    assert table.endswith(f"{generation[0].detail.rpartition('cache: ')[2]} | xlnet |")


@pytest.mark.slow
def test_a_case_generates():
    result = run_generation("causal/mistral", "sm89")
    assert result.outcome == Outcome.FIXED_CACHE, result


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "outcome"),
    [
        ("causal/gptj", Outcome.ONE_ENGINE),
        ("causal/llama4_text", Outcome.ONE_ENGINE),
        ("encoder/modernbert", Outcome.ONE_ENGINE),
        ("encoder/tapas", Outcome.PARTLY_IN_PYTORCH),
        ("timm/convnext", Outcome.ONE_ENGINE),
    ],
)
def test_a_case(case, outcome):
    result = run_case(case, "sm89")
    assert result.outcome == outcome, result


@pytest.mark.slow
def test_a_checkpoint():
    result = run_checkpoint("causal/llama", "sm89")
    assert result.outcome in PASSED, result


@pytest.mark.exhaustive
def test_the_command_runs_only_what_its_results_lack(tmp_path, capsys):
    results = tmp_path / "results.jsonl"
    results.write_text(json.dumps({"case": "encoder/bert", "outcome": "crashed"}) + "\n")
    main(["encoder/bert", "encoder/distilbert", "--only", "engine", "--results", str(results)])
    assert [json.loads(line)["outcome"] for line in results.read_text().splitlines()] == [
        "crashed",
        "one engine",
    ]
    assert "Of the 2 models that `torch.export` takes, 1 (50.0%)" in capsys.readouterr().out
