import json
import os
import subprocess
import sys
import zipfile

import pytest
import torch
from torch.export import Dim

import trt_quant
from tests.helpers.cli import STAGE, error_of, run, run_json
from tests.helpers.support import mlp, with_modelopt, with_pt2e

X = torch.randn(4, 32, generator=torch.Generator().manual_seed(0))
ROWS = ({0: Dim("rows", max=16)},)
FLAGS = ("--target", "sm120", "--simulator")


class LeavesATrace:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (str(self.folder),)


@pytest.fixture
def program(tmp_path):
    model = with_pt2e(mlp(32, 32, 8), "xnnpack", X, dynamic_shapes=ROWS)
    torch.export.save(torch.export.export(model, (X,), dynamic_shapes=ROWS), tmp_path / "m.pt2")
    return tmp_path / "m.pt2"


def replace_part(path, ending, change):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in parts.items():
            archive.writestr(name, change(content) if name.endswith(ending) else content)


def test_a_program_keeps_its_ranges_and_its_quantizers(program):
    file = program.with_suffix(".trtq")
    data = run_json("compile", program, "-o", file, *FLAGS)
    assert (data["report"]["sources"], data["inputs"][0]["max_shape"]) == (["pt2e"], [16, 32])
    assert run_json("verify", file, program)["passed"]
    narrower = run_json("compile", program, "-o", file, "--input", "input=2..8,32", *FLAGS)
    assert narrower["inputs"][0]["max_shape"] == [8, 32]
    assert trt_quant.load(file).simulate(X).shape == (4, 8)


def test_a_warning_is_one_line(tmp_path):
    torch.export.save(
        torch.export.export(mlp(32, 8), (X,), dynamic_shapes=({0: Dim("n")},)), tmp_path / "m.pt2"
    )
    result = run("compile", tmp_path / "m.pt2", "-o", tmp_path / "m.trtq", *FLAGS)
    assert (result.code, result.err.count("\n")) == (0, 1)
    assert result.err.startswith("Warning: input 'input': dimension 0 has no upper bound")


def test_a_pickle_runs_only_if_allowed(program, tmp_path):
    trace = tmp_path / "trace"
    torch.save(((X,), {"extra": LeavesATrace(trace)}), tmp_path / "inputs.pt")
    replace_part(program, "sample_inputs/model.pt", lambda _: (tmp_path / "inputs.pt").read_bytes())
    command = ("compile", program, "-o", tmp_path / "m.trtq", "--input", "input=4,32", *FLAGS)
    assert "--allow-pickle" in error_of(*command)
    assert not trace.exists()
    assert "TORCH_FORCE_WEIGHTS_ONLY_LOAD" not in os.environ
    assert run(*command, "--allow-pickle").code == 0
    assert trace.exists()


def test_a_size_is_not_run_as_code(program, tmp_path):
    code = json.dumps(f"open({str(tmp_path / 'trace')!r}, 'w') and Symbol(")[:-1].encode()
    replace_part(program, "models/model.json", lambda graph: graph.replace(b'"Symbol(', code))
    assert "can run code" in error_of("compile", program, "-o", tmp_path / "m.trtq")
    assert not (tmp_path / "trace").exists()


def test_mistakes(program, tmp_path):
    output = ("-o", tmp_path / "m.trtq")
    assert "this is the source too" in error_of("compile", program, "-o", program)
    assert "checkpoints only" in error_of("compile", program, *output, "--dtype", "float16")
    assert "--input NAME=SHAPE" in error_of("compile", program, *output, "--batch", "2")
    assert "the program's inputs are input." in error_of("compile", program, *output, "--input", "x=4,32")
    assert "absent.pt2: no such file" in error_of("compile", tmp_path / "absent.pt2", *output)
    replace_part(
        program, "models/model.json", lambda graph: graph.replace(b"ops.aten.relu", b"ops.mine.relu")
    )
    assert "torch.ops.mine.relu" in error_of("compile", program, *output)
    program.write_bytes(program.read_bytes()[:1000])
    assert "m.pt2: it can't be loaded" in error_of("compile", program, *output)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["pt2e", "modelopt"])
def test_a_fresh_process_finds_the_operators_and_makes_no_noise(program, source):
    if source == "modelopt":
        from modelopt.torch.quantization.utils import export_torch_mode

        model = with_modelopt(mlp(32, 32, 8), "FP8_DEFAULT", X)
        with export_torch_mode():
            torch.export.save(torch.export.export(model, (X,)), program)
    command = [sys.executable, "-m", "trt_quant", "compile", program, "-o", program.with_suffix(".trtq")]
    result = subprocess.run([*command, *FLAGS, "--json"], capture_output=True, text=True)
    assert result.returncode == 0
    # Our own warning, and nothing from the libraries.
    (warning,) = STAGE.sub("", result.stderr).splitlines()
    assert "from 32 to 8 features is too narrow" in warning
    report = json.loads(result.stdout)["report"]
    assert (report["sources"], [layer["mode"] for layer in report["layers"]]) == (
        [source],
        ["native", "emulated"],
    )
