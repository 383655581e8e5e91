"""What happens with libraries that are missing or broken, each in a process of its own."""

import subprocess
import sys
import textwrap

import pytest

HIDE = """
import importlib.machinery, sys

class Hiding(importlib.machinery.PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name.split(".")[0] in {hidden!r} else super().find_spec(name, path, target)

sys.meta_path[sys.meta_path.index(importlib.machinery.PathFinder)] = Hiding
"""
MODELS = """
import torch, trt_quant

class TensorQuantizer(torch.nn.Identity):
    pass

x, plain = torch.randn(2, 8), torch.nn.Linear(8, 8).eval()
quantized = torch.nn.Sequential(TensorQuantizer(), plain).eval()

def refusal(function, *args):
    try:
        function(*args)
    except trt_quant.TrtQuantError as error:
        return str(error)
"""


def run(code, hidden=(), cwd=None):
    script = HIDE.format(hidden=hidden) + textwrap.dedent(code)
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, cwd=cwd, check=False
    )
    assert done.returncode == 0, done.stderr
    return done


def with_models(code):
    return MODELS + textwrap.dedent(code)


def test_importing_loads_no_heavy_library():
    loaded = run("import trt_quant; print(*sys.modules)").stdout.split()
    assert not {"torch", "numpy", "rich", "tensorrt", "torch_tensorrt", "transformers"}.intersection(loaded)


@pytest.mark.slow
def test_with_neither_modelopt_nor_torchao():
    code = """
    compiled = trt_quant.compile(plain, [x], target="sm89")
    assert trt_quant.verify(plain, compiled, [x]).passed
    print(trt_quant.detect(plain), trt_quant.detect(quantized), refusal(trt_quant.compile, quantized, [x]))
    """
    done = run(with_models(code), hidden=("modelopt", "torchao", "transformers"))
    assert done.stdout.startswith(
        "[] ['modelopt'] the model was quantized by ModelOpt, which is not installed"
    )
    assert "pip install nvidia-modelopt" in done.stdout
    assert done.stderr == ""


@pytest.mark.slow
def test_a_broken_modelopt_is_not_called_missing(tmp_path):
    (tmp_path / "modelopt").mkdir()
    (tmp_path / "modelopt" / "__init__.py").write_text("import a_lost_dependency")
    code = """
    print(trt_quant.detect(plain), refusal(trt_quant.detect, quantized))
    assert trt_quant.compile(plain, [x], target="sm89").engines
    """
    printed = run(with_models(code), hidden=("transformers",), cwd=tmp_path).stdout
    assert printed.startswith("[] ModelOpt is installed but broken")
    assert "a_lost_dependency" in printed


def test_with_no_tensorrt():
    printed = run(
        with_models("print(refusal(trt_quant.compile, plain, [x]))"), hidden=("torch_tensorrt",)
    ).stdout
    assert printed.startswith("Torch-TensorRT is not installed. Install trt-quant with the extra 'rtx'")


@pytest.mark.slow
def test_a_normal_compile_prints_nothing():
    code = """
    import atexit, gc
    atexit.unregister(gc.freeze)  # Nor at a full exit, which the tests' sitecustomize.py cuts short.
    assert trt_quant.compile(plain, [x], target="sm89").engines
    assert trt_quant.detect(quantized) == []  # ModelOpt's own answer now, not the class's name.
    """
    done = run(with_models(code))
    assert (done.stdout, done.stderr) == ("", "")
