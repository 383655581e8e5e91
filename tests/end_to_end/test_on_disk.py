"""Weights and plans that stay on disk give what those in memory do, and running out of room is explained."""

import copy
import os
import pickle
import resource
import shutil
import signal
import zipfile
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

import trt_quant
from tests.helpers.cli import error_of
from tests.helpers.language_models import IDS, causal
from tests.helpers.support import assert_verified, build, mlp
from trt_quant import TrtQuantError
from trt_quant.common import mapped, resources
from trt_quant.upstream.building import NetworkBuilder

pytestmark = [pytest.mark.forks, pytest.mark.filterwarnings("ignore::trt_quant.TrtQuantWarning")]

X = torch.linspace(-2, 2, 128).reshape(4, 32)
EARLIER_FILE = Path(__file__).parent / "released" / "fixtures" / "9cc2303" / "record-int4.trtq"


def file_behind(address):
    """The path of the file that the system has mapped at the address; empty for plain memory."""
    # Not psutil's list, for which the system counts every page of the process.
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(bound, 16) for bound in line.partition(" ")[0].split("-"))
        if start <= address < end:
            return "".join(line.partition("/")[1:])


def weights_of(compiled):
    layers = (layer for engine in compiled.engines for layer in engine.network.layers)
    found = (layer.attributes.get("weights") for layer in layers)
    return [weight for weight in found if weight is not None and weight.nbytes >= 256]


def address_of(engine):
    return torch.frombuffer(engine.serialized, dtype=torch.uint8).data_ptr()


@pytest.mark.parametrize("recipe", ["int4", "fp8"])
def test_weights_stay_in_files_from_the_checkpoint_to_the_loaded_file(recipe, tmp_path, request):
    model = causal(tie_word_embeddings=True, hidden_size=128, intermediate_size=256)
    trt_quant.quantize(model, recipe, target="sm120").save_pretrained(tmp_path)
    in_memory = build(trt_quant.from_pretrained(tmp_path), IDS)
    request.getfixturevalue("all_large")
    on_disk = build(trt_quant.from_pretrained(tmp_path), IDS)
    on_disk.save(file := tmp_path / "model.trtq", simulator=True)
    loaded = trt_quant.load(file)
    for name in ("weight_bytes", "cost"):
        assert getattr(on_disk.report, name) == getattr(in_memory.report, name)
    for compiled, place in ((on_disk, mapped.scratch_folder()), (loaded, file)):
        assert compiled.simulate(IDS).logits.equal(in_memory.simulate(IDS).logits)
        addresses = [address_of(compiled.engines[0]), *(one.data_ptr() for one in weights_of(compiled))]
        assert len(addresses) > 5
        assert all(file_behind(address).startswith(str(place)) for address in addresses)


def test_changing_a_mapped_model_changes_neither_its_checkpoint_nor_its_engine(tmp_path, all_large):
    causal().save_pretrained(tmp_path)
    compiled = build(model := trt_quant.from_pretrained(tmp_path), IDS)
    before, logits = (tmp_path / "model.safetensors").read_bytes(), compiled.simulate(IDS).logits
    for parameter in model.parameters():
        parameter.data.zero_()
    assert compiled.simulate(IDS).logits.equal(logits)
    assert (tmp_path / "model.safetensors").read_bytes() == before


def test_a_mapped_file_verifies_copies_and_is_saved_over_itself(tmp_path, all_large):
    model, file = mlp(32, 64, 32), tmp_path / "model.trtq"
    compiled = build(trt_quant.quantize(model, "int8", target="sm120"), X)
    compiled.save(file, simulator=True)
    (loaded := trt_quant.load(file)).save(file, simulator=True)
    assert_verified(model, trt_quant.load(file), X)
    file.unlink()
    for one in (loaded, copy.deepcopy(loaded), pickle.loads(pickle.dumps(loaded))):
        assert one.simulate(X).equal(compiled.simulate(X))
        assert (type(one.engines[0].plan), one.engines[0].plan) == (bytes, compiled.engines[0].plan)


def test_a_mapped_file_that_is_overwritten_or_damaged_is_refused(tmp_path, all_large):
    for name in "ab":
        build(mlp(32, 32), X).save(tmp_path / name, simulator=True)
    loaded = trt_quant.load(file := tmp_path / "a")
    shutil.copyfile(tmp_path / "b", file)
    for use in (
        lambda: loaded.simulate(X),
        lambda: loaded.engines[0].plan,
        lambda: copy.deepcopy(loaded),
        lambda: loaded.save(tmp_path / "c"),
    ):
        with pytest.raises(TrtQuantError, match="overwritten after it was loaded") as caught:
            use()
        assert caught.value.where == str(file)
    content = bytearray(file.read_bytes())
    content[900] ^= 1
    file.write_bytes(content)
    with pytest.raises(TrtQuantError, match=r"engine_0\.plan does not match its checksum"):
        trt_quant.load(file)


def test_calls_in_pytorch_keep_their_weights_when_the_file_is_overwritten(tmp_path, all_large):
    build(model := mlp(32, 32), X, torch_executed_modules=["0"]).save(file := tmp_path / "a", simulator=True)
    loaded = trt_quant.load(file)
    file.write_bytes(b"")
    torch.testing.assert_close(loaded.simulate(X), model(X))


def test_a_disk_that_gives_no_size_is_not_refused(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: (0, 0, 0))
    assert len(build(mlp(32, 32), X).engines) == 1


def test_an_earlier_release_s_unaligned_file_is_mapped_too(request):
    expected = weights_of(trt_quant.load(EARLIER_FILE))
    request.getfixturevalue("all_large")
    found = weights_of(trt_quant.load(EARLIER_FILE))
    assert found
    assert all(
        one.data_ptr() % 64 == 0 and one.equal(other) for one, other in zip(found, expected, strict=True)
    )


def test_parts_beyond_zip_s_32_bit_sizes_are_aligned(tmp_path, monkeypatch, all_large):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 4096)
    (compiled := build(mlp(32, 64, 32), X)).save(file := tmp_path / "model.trtq", simulator=True)
    loaded = trt_quant.load(file)
    assert {file_behind(weight.data_ptr()) for weight in weights_of(loaded)} == {str(file)}
    assert loaded.simulate(X).equal(compiled.simulate(X))


def test_scratch_files_have_no_name_and_go_with_their_tensors(tmp_path, monkeypatch, all_large):
    monkeypatch.setattr(mapped, "scratch_folder", lambda: tmp_path)
    whole = torch.randn(32, 32)
    spiller = mapped.Spiller()
    one, other = spiller(whole), spiller(whole[8:].t())
    assert other.equal(whole[8:].t())
    assert other.data_ptr() == one[8:].data_ptr()
    assert (file_behind(address := one.data_ptr()).startswith(str(tmp_path)), os.listdir(tmp_path)) == (
        True,
        [],
    )
    del whole, one, other
    assert not (file_behind(address) or "").startswith(str(tmp_path))


@pytest.fixture
def no_builds(monkeypatch):
    monkeypatch.setattr(NetworkBuilder, "build", lambda *_: pytest.fail("it went on to build"))


def test_too_little_memory_is_refused_before_any_engine_is_built(monkeypatch, no_builds):
    monkeypatch.setattr(resources, "free_memory", lambda: 10**6)
    with pytest.raises(
        TrtQuantError, match=r"needs about 1\.6 MB of memory, and 1\.0 MB is free.*max_engine_size"
    ):
        build(mlp(32, 512, 512), X, max_engine_size=1)


def test_too_little_disk_space_is_refused_before_any_engine_is_built(monkeypatch, no_builds):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: (10**9, 0, 1000))
    with pytest.raises(TrtQuantError, match=r"4\.2 kB of disk space is needed, and 1\.0 kB is free.*TMPDIR"):
        build(mlp(32, 32), X)


def test_the_command_checks_the_output_s_disk_before_it_runs_the_model(tmp_path, monkeypatch):
    causal().save_pretrained(source := tmp_path / "source")
    monkeypatch.setattr("trt_quant.cli.compile._compile", lambda *_: pytest.fail("it went on"))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: (10**9, 0, 1000))
    message = error_of("compile", source, "-o", tmp_path / "model.trtq")
    assert str(tmp_path) in message
    assert "of disk space is needed, and 1.0 kB is free" in message


def test_the_command_replaces_no_file_of_its_source(tmp_path, monkeypatch):
    causal().save_pretrained(source := tmp_path / "source")
    (blob := tmp_path / "blob").touch()
    (source / "linked").symlink_to(blob)
    (tmp_path / "link").symlink_to(source / "config.json")
    for name in ("model.safetensors", "new/../model.safetensors", "linked", "../link"):
        assert "a file of the source" in error_of("compile", source, "-o", source / name)
    monkeypatch.setattr("trt_quant.cli.compile._compile", Mock(side_effect=TrtQuantError("it went on")))
    assert "it went on" in error_of("compile", source, "-o", source / "../blob")


def test_a_tmpdir_that_is_missing_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    assert mapped.scratch_folder() == tmp_path
    monkeypatch.setenv("TMPDIR", str(tmp_path / "typo"))
    with pytest.warns(trt_quant.TrtQuantWarning, match="TMPDIR is .*typo"):
        assert mapped.scratch_folder().is_dir()


def test_a_wrong_setting_is_refused_before_quantizing(monkeypatch):
    monkeypatch.setattr("trt_quant.api.language_models.quantize_by", lambda *_: pytest.fail("it went on"))
    with pytest.raises(TrtQuantError, match="optimization_level"):
        trt_quant.compile_language_model(causal(), "int4", target="sm120", optimisation_level=5)


def test_a_disk_that_fills_while_the_plan_is_written_is_named():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, limits[1]))
    try:
        with pytest.raises(TrtQuantError, match=r"1\.0 MB more could not be written.*TMPDIR") as caught:
            build(mlp(500, 500), torch.randn(2, 500))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.where == str(mapped.scratch_folder())


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, the builder runs in this process")
def test_a_killed_builder_is_out_of_memory_and_is_not_tried_again(monkeypatch, tmp_path):
    def killed(*_):
        with (tmp_path / "attempts").open("a") as attempts:
            attempts.write("x")
        os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch.setattr(NetworkBuilder, "_build", killed)
    with pytest.raises(
        TrtQuantError, match=r"killed at .* lack of memory.* four times .* 1\.0 MB .*max_engine_size"
    ):
        build(mlp(500, 500), torch.randn(2, 500))
    assert (tmp_path / "attempts").read_text() == "x"


def test_a_refused_allocation_says_how_much_was_asked_for(monkeypatch):
    monkeypatch.setattr(
        "trt_quant.compiler.pipeline.lower", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8)
    )
    with pytest.raises(
        TrtQuantError, match=rf"stage 'lower': it ran out of memory .* {2**60} bytes"
    ) as caught:
        build(mlp(32, 32), X)
    assert isinstance(caught.value, MemoryError)
