"""The rules of the layout that import-linter can't state."""

import ast
import subprocess
import sys
from pathlib import Path

import trt_quant

ROOT = Path(trt_quant.__file__).parent


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def test_there_are_at_most_three_loose_modules():
    assert len(list(ROOT.glob("*.py"))) <= 3


def test_no_package_uses_the_private_names_of_another():
    defined, used = {}, set()
    for file in ROOT.rglob("*.py"):
        package = file.relative_to(ROOT).parts[0]
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("trt_quant."):
                assert not any(is_private(alias.name) for alias in node.names), file
            elif isinstance(node, ast.FunctionDef | ast.ClassDef):
                defined.setdefault(node.name, set()).add(package)
            elif isinstance(node, ast.Attribute) and is_private(node.attr):
                if getattr(node.value, "id", None) in ("self", "cls"):
                    defined.setdefault(node.attr, set()).add(package)
                else:
                    used.add((node.attr, package))
    # torch's own, which our modules have too.
    inherited = {"_buffers", "_parameters", "_modules", "_apply", "_check"}
    foreign = {(name, package) for name, package in used if package not in defined.get(name, {package})}
    assert {use for use in foreign if use[0] not in inherited} == set()


def test_loading_a_file_needs_no_other_import_for_our_operators():
    names = ["update_cache", "causal_within", "transfer", "fake_quantize", "dequantize"]
    code = f"import torch, trt_quant.saving.reading; [getattr(torch.ops.trt_quant, name) for name in {names}]"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT.parent).returncode == 0
