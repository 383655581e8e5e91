import random
import re
import zipfile

import pytest
import torch

import trt_quant
from tests.helpers.compiled_models import edit_manifest, relabel, rewrite, segmented
from trt_quant import TrtQuantError
from trt_quant.saving import archive


def refusal(path, pattern):
    with pytest.raises(TrtQuantError, match=pattern) as caught:
        trt_quant.load(path)
    assert caught.value.where == str(path)
    assert caught.value.remedy


@pytest.mark.parametrize("kept", [0, 0.001, 0.5, 0.9999])
def test_a_truncated_file(saved, kept):
    saved.write_bytes(saved.read_bytes()[: int(saved.stat().st_size * kept)])
    refusal(saved, "damaged")


def test_no_flipped_bit_changes_what_is_loaded(saved, tmp_path):
    original, chance, refused = saved.read_bytes(), random.Random(0), 0
    # The index and the manifest are at the end.
    places = [
        *chance.sample(range(len(original)), 30),
        *chance.sample(range(len(original) - 3000, len(original)), 300),
    ]
    for place in places:
        damaged = bytearray(original)
        damaged[place] ^= 1 << chance.randrange(8)
        saved.write_bytes(damaged)
        try:
            loaded = trt_quant.load(saved)
        except TrtQuantError as error:
            refused += error.where == str(saved)
            continue
        loaded.save(tmp_path / "again.trtq", simulator=True)
        assert (tmp_path / "again.trtq").read_bytes() == original
    assert refused > len(places) / 2


@pytest.mark.parametrize("part", ["plans/engine_1.plan", "tensors/0", "networks/engine_0.json"])
def test_a_part_that_was_swapped_or_left_out(saved, part):
    refusal(rewrite(saved, lambda parts: parts.update({part: parts[part][::-1]})), f"{part} does not match")
    refusal(rewrite(saved, lambda parts: parts.pop(part)), f"damaged.*{part}")


def test_a_newer_format(saved):
    edit_manifest(saved, lambda manifest: manifest.update(version=6, parts=None))
    refusal(saved, "format 6, which is newer.*pip install --upgrade trt-quant")


@pytest.mark.parametrize("key", ["version", "libraries", "report", "signature", "program", "parts"])
@pytest.mark.parametrize("value", [None, "text", []])
def test_a_manifest_of_the_wrong_shape(saved, key, value):
    refusal(edit_manifest(saved, lambda manifest: manifest.update({key: value})), "damaged")


def test_files_of_other_kinds(tmp_path):
    path = tmp_path / "m.trtq"
    refusal(path, "no such file")
    refusal(tmp_path, "not a regular file")
    torch.save({"weight": torch.ones(3)}, path)
    refusal(path, "not a trt-quant file")
    path.write_bytes(segmented()[1].engines[0].plan)
    refusal(path, "not a trt-quant file")
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n")
    refusal(path, "git lfs pull")
    with pytest.raises(TrtQuantError, match="expected a file's path"):
        trt_quant.load(3)


def test_a_manifest_beyond_the_limit(tmp_path):
    with zipfile.ZipFile(tmp_path / "m.trtq", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as zipped:
        zipped.writestr("manifest.json", b" " * (archive.JSON_LIMIT + 1))
    refusal(tmp_path / "m.trtq", "larger than the limit of 128 MiB")


@pytest.mark.parametrize(
    "name",
    [
        "os.getcwd",
        "operator.attrgetter",
        "torch.load",
        "torch.ops.load_library",
        "torch.ops.aten.from_file.default",
        "torch.ops.aten.add.__class__",
        "torch.ops.higher_order.call_torchbind",
        "torch.ops.unheard_of.function.default",
    ],
)
def test_a_file_calls_only_operators(saved, name):
    def change(manifest):
        next(step for step in manifest["program"]["steps"] if "operator" in step)["operator"] = name

    refusal(edit_manifest(saved, change), re.escape(name))


@pytest.mark.parametrize("label", [{"version": [0, 9]}, {"version": [99, 1], "rtx": False}])
def test_a_plan_for_another_tensorrt_simulates_but_does_not_run(saved, label):
    loaded, x = trt_quant.load(relabel(saved, **label)), torch.ones(1, 32)
    assert torch.equal(loaded.simulate(x, 2.0)["scores"], segmented()[1].simulate(x, 2.0)["scores"])
    version = "{}.{}".format(*label["version"])
    with pytest.raises(
        TrtQuantError, match=f"for TensorRT.* {version}, but .* is installed.*=={version}"
    ) as caught:
        loaded(x, 2.0)
    assert caught.value.where == str(saved)
