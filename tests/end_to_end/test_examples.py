import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

from trt_quant.upstream import IS_RTX

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run_example(name):
        monkeypatch.setattr(sys, "argv", [name, str(tmp_path)])
        runpy.run_path(str(EXAMPLES / f"deploy_{name}.py"), run_name="__main__")

    yield run_example
    torch.compiler.reset()


@pytest.mark.parametrize(
    "name",
    [
        "file",
        "torch_compile",
        pytest.param("torchserve", marks=pytest.mark.slow),
        pytest.param("torch_tensorrt", marks=pytest.mark.gpu),
    ],
)
def test_an_example_gets_the_models_results(run, capsys, name):
    run(name)
    difference = float(
        re.fullmatch(r"Largest difference from the model: (\S+)\n", capsys.readouterr().out)[1]
    )
    # A GPU may multiply in TF32.
    assert difference < (1e-2 if torch.cuda.is_available() else 1e-5)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_the_stock_example_says_that_it_needs_a_gpu(run):
    with pytest.raises(SystemExit, match="needs an NVIDIA GPU"):
        run("torch_tensorrt")


@pytest.mark.slow
def test_the_triton_example_writes_a_config_for_the_backend_that_takes_its_plan(run, capfd):
    run("triton")
    printed = capfd.readouterr().out
    assert "dynamic_batching" in printed
    assert ('backend: "python"' in printed) == IS_RTX


@pytest.mark.slow
def test_the_demo_verifies_its_engine_and_writes_the_plan(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["demo.py", str(tmp_path / "demo.plan")])
    with pytest.raises(SystemExit) as ending:
        runpy.run_path(str(EXAMPLES / "demo.py"), run_name="__main__")
    assert not ending.value.code
    assert (tmp_path / "demo.plan").stat().st_size > 10**7
