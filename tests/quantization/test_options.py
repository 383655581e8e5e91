"""`ignore` and `group_size`."""

import pytest
import torch
from torch import nn

import trt_quant
from tests.helpers.support import Function, mlp
from tests.quantization.test_quantize import families
from trt_quant import TrtQuantError, TrtQuantWarning, quantize


def attention_and_gate():
    def block():
        return nn.ModuleDict({name: nn.Linear(128, 128) for name in ("q_proj", "k_proj", "gate")})

    def forward(self, x):
        for one in self.blocks:
            x = one["gate"](one["q_proj"](x) + one["k_proj"](x))
        return x

    return Function(forward, blocks=nn.ModuleList([block(), block()]))


@pytest.mark.parametrize("recipe", ["int4", "w8a8"])
@pytest.mark.parametrize(
    ("ignore", "left"),
    [
        (["*.gate", "q_proj"], {"blocks.0.k_proj", "blocks.1.k_proj"}),
        (["blocks.0", "*.[qk]_proj"], {"blocks.1.gate"}),
        ("*_proj", {"blocks.0.gate", "blocks.1.gate"}),
    ],
)
def test_ignored_modules_stay_as_they_are(recipe, ignore, left):
    model, x = attention_and_gate().half(), torch.randn(64, 128).half()
    small = quantize(model, recipe, [x], target="sm89", ignore=ignore)
    assert set(families(small)) == left
    for path, layer in model.named_modules():
        if isinstance(layer, nn.Linear) and path not in left:
            assert torch.equal(small.get_submodule(path)(x), layer(x))


def test_a_pattern_that_names_nothing_or_everything():
    with pytest.warns(TrtQuantWarning, match="'gaet', which names no module.*Did you mean 'gate'"):
        quantize(attention_and_gate(), "int8", ignore=["gaet"])
    with pytest.raises(TrtQuantError, match="leaves no weight"):
        quantize(attention_and_gate(), "int8", ignore=["blocks"])
    with pytest.raises(TrtQuantError, match="`ignore` is"):
        quantize(attention_and_gate(), "int8", ignore=[nn.Linear])


@pytest.mark.parametrize("size", [32, 128])
def test_the_group_size_reaches_the_engine(size):
    model, x = mlp(256, 256).half(), torch.randn(8, 256).half()
    compiled = trt_quant.compile(quantize(model, "int4", [x], group_size=size), [x], target="sm89")
    (layer,) = compiled.report.layers
    assert (layer.mode, layer.weight_bytes) == ("weight_only", 256 * 256 // 2 + 2 * 256 * 256 // size)
    assert trt_quant.verify(model, compiled, [x]).passed


@pytest.mark.parametrize(("recipe", "size"), [("int4", 48), ("int4", "64"), ("int8", 64)])
def test_a_group_size_with_no_kernel_is_refused(recipe, size):
    with pytest.raises(TrtQuantError, match="group size"):
        quantize(mlp(64, 64), recipe, group_size=size)


def test_a_whole_path_names_only_its_own_module():
    model = nn.Sequential(nn.Linear(64, 64), nn.Sequential(nn.Linear(64, 64)))
    assert set(families(quantize(model, "int8", ignore=["0"]))) == {"1.0"}
