"""What happens when the real builder fails. Turning a workaround off makes it fail."""

import pytest
import torch
from torch import nn

import trt_quant
from tests.helpers.packing import with_packed_weights
from tests.helpers.support import assert_verified, build
from tests.helpers.transformers import token_ids, transformer, varying
from trt_quant import TrtQuantError
from trt_quant.compiler import pipeline
from trt_quant.targets.quirks import QUIRKS, Affected, Quirk
from trt_quant.upstream import IS_RTX

pytestmark = [pytest.mark.forks, pytest.mark.skipif(not IS_RTX, reason="these are TensorRT-RTX's faults")]


def without(quirk, monkeypatch):
    monkeypatch.setitem(QUIRKS, quirk, Affected(rtx_fixed_in=(0, 0)))


def test_a_failed_build_names_the_layer_and_its_remedy_works(monkeypatch):
    without(Quirk.BF16_DECONVOLUTION, monkeypatch)
    layers = nn.Conv2d(8, 16, 1), nn.ReLU(), nn.ConvTranspose2d(16, 16, 2, 2), nn.ReLU(), nn.Conv2d(16, 8, 1)
    model, x = nn.Sequential(*layers).bfloat16().eval(), torch.randn(2, 8, 5, 5).bfloat16()
    with pytest.raises(TrtQuantError, match=r"(?s)^2: .* could not build .*torch_executed_modules=\['2'\]"):
        build(model, x)
    assert_verified(model, build(model, x, torch_executed_modules=["2"]), x)


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU the builder runs in this process")
def test_a_crash_of_the_builder_is_an_error_and_the_process_lives(monkeypatch):
    without(Quirk.JOINED_HEADS, monkeypatch)
    with pytest.raises(TrtQuantError, match=r"^transformer\.h\.0\b.* It crashed: Segmentation fault"):
        build(transformer("gpt2", attn_implementation="eager"), token_ids(1, 16))


def test_a_safer_form_is_tried_and_said(monkeypatch):
    lower = pipeline.lower

    def lower_badly_if_tuned(*arguments, tuned, **how):
        with monkeypatch.context() as patches:
            if tuned:
                without(Quirk.BF16_DECONVOLUTION, patches)
            return lower(*arguments, tuned=tuned, **how)

    monkeypatch.setattr(pipeline, "lower", lower_badly_if_tuned)
    model, x = nn.ConvTranspose2d(16, 16, 2, 2).bfloat16().eval(), torch.randn(2, 16, 5, 5).bfloat16()
    with pytest.warns(trt_quant.TrtQuantWarning, match="built with no layers merged"):
        compiled = trt_quant.compile(model, [x], target="sm89")
    assert_verified(model, compiled, x)


@pytest.mark.slow
def test_layers_that_share_their_weights_build():
    model = with_packed_weights(transformer("albert"), "int8")
    assert_verified(model, build(model, varying(2, 16)), token_ids(3, 9))
