"""Wherever saving stops, the folder holds the old checkpoint or the new one."""

import errno
import itertools
import os
import shutil

import pytest
import torch
import transformers

from tests.helpers.checkpoints import output_of, tiny
from trt_quant import TrtQuantError, from_pretrained, quantize

SINGLE, SHARDED = "5GB", "120KB"


@pytest.fixture(scope="module")
def models():
    """The two have the same tensor names and shapes, so a mixture of their files would load."""
    other = tiny(hidden_act="relu")
    for parameter in other.parameters():
        parameter.data *= 1.5
    return quantize(tiny(), "int8"), quantize(other, "int8")


def files_in(folder):
    return {path.name: path.read_bytes() if path.is_file() else None for path in folder.iterdir()}


def failure(number):
    def fail(*args, **kwargs):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.parametrize(("before", "after"), [(SINGLE, SHARDED), (SHARDED, SINGLE), (SHARDED, SHARDED)])
def test_a_kill_at_any_step(models, tmp_path, monkeypatch, before, after):
    folder, moments = tmp_path / "model", []
    models[0].save_pretrained(folder, before)

    def copying_first(step):
        def run(*args, **kwargs):
            if "dir_fd" not in kwargs:
                moments.append(shutil.copytree(folder, tmp_path / str(len(moments))))
            return step(*args, **kwargs)

        return run

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink"):
            patch.setattr(os, name, copying_first(getattr(os, name)))
        patch.setattr(os, "rename", failure(errno.EEXIST))  # As on Windows.
        models[1].save_pretrained(folder, after)
    expected, found = [output_of(model) for model in models], []
    for moment in (*moments, folder):
        ours = output_of(from_pretrained(moment)).float()
        found.append([torch.equal(ours, one) for one in expected].index(True))
        theirs = output_of(transformers.LlamaForCausalLM.from_pretrained(moment)).float()
        assert (theirs - ours).norm() < (expected[0] - expected[1]).norm() / 100
    assert [age for age, _ in itertools.groupby(found)] == [0, 1]
    models[1].save_pretrained(moments[2], after)
    assert files_in(moments[2]).keys() == files_in(folder).keys()
    assert not list(folder.glob(".*"))


def test_a_full_disk_changes_nothing(models, tmp_path):
    resource = pytest.importorskip("resource")
    models[0].save_pretrained(tmp_path)
    before, limits = files_in(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        for folder in (tmp_path, tmp_path / "new"):
            with pytest.raises(TrtQuantError, match="it could not be written"):
                models[1].save_pretrained(folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files_in(tmp_path) == before


def test_without_links_and_with_old_weights_that_are_in_use(models, tmp_path, monkeypatch):
    models[0].save_pretrained(tmp_path)
    replace = os.replace

    def as_on_windows(source, target):
        (failure(errno.EACCES) if target == tmp_path / "model.safetensors" else replace)(source, target)

    monkeypatch.setattr(os, "link", failure(errno.EPERM))
    monkeypatch.setattr(os, "replace", as_on_windows)
    with pytest.raises(TrtQuantError, match="the new checkpoint is whole"):
        models[1].save_pretrained(tmp_path)
    monkeypatch.setattr(os, "replace", replace)
    assert torch.equal(output_of(from_pretrained(tmp_path)).float(), output_of(models[1]))
    models[0].save_pretrained(tmp_path)
    assert torch.equal(output_of(from_pretrained(tmp_path)).float(), output_of(models[0]))
    assert not list(tmp_path.glob(".*"))
