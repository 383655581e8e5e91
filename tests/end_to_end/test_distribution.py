"""The package as users get it, and the demo."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
USE = """
import sys, torch, trt_quant
assert trt_quant.__file__.startswith(sys.argv[1]), trt_quant.__file__
model, x = torch.nn.Linear(8, 8).eval(), torch.randn(2, 8)
trt_quant.compile(model, [x], target="sm89").save("model.trtq", simulator=True)
assert trt_quant.verify(model, trt_quant.load("model.trtq"), [x]).passed
"""

pytestmark = pytest.mark.slow


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_works_outside_the_checkout(source, tmp_path):
    requirement, site = f"git+{ROOT.as_uri()}", tmp_path / "site"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", ROOT)
        (requirement,) = (tmp_path / "dist").glob("*.whl")
    elif not (ROOT / ".git").exists():
        pytest.skip("this is no git checkout")
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, requirement)
    outside = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    run(sys.executable, "-c", USE, site, **outside)
    assert "1 engine" in run(site / "bin" / "trt-quant", "inspect", "model.trtq", **outside)


def test_the_demo_writes_a_plan_and_verifies_it(tmp_path):
    printed = run(sys.executable, ROOT / "examples" / "demo.py", tmp_path / "demo.plan")
    printed = " ".join(printed.split())
    # The rest is its attention.
    assert "94.7% native" in printed
    assert float(re.search(r"an estimated ([\d.]+)x the speed", printed)[1]) > 1
    assert float(re.search(r"Cosine ([\d.]+)", printed)[1]) > 0.995
    assert "Verification passed" in printed
    # MiniLM has 22.7 million weights.
    assert 22.7e6 < (tmp_path / "demo.plan").stat().st_size < 34e6
