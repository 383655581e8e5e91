"""Which module could take a layer's smoothing scales."""

import pytest
import torch
from hypothesis import given
from torch import nn

from tests.helpers.language_models import IDS, causal
from tests.helpers.structures import STRUCTURES, WIDTH, Structure
from trt_quant import quantize
from trt_quant.common.progress import Progress
from trt_quant.data.batches import Batch
from trt_quant.quantization.calibration import Calibration
from trt_quant.quantization.folding import FoldTargets
from trt_quant.quantization.half_precision import PeakActivation
from trt_quant.quantization.weights import find_weights


@torch.no_grad()
def targets_of(model, *inputs):
    weights, batches = find_weights(model), [Batch(inputs, {})]
    targets = FoldTargets(model, weights, batches)
    blocks = Calibration(model, weights, batches, PeakActivation()).blocks(Progress())
    return {
        group.weights: targets.of(group.weights) for block in blocks for group in block if group.statistics
    }


LLAMA = {"q_proj": "input_layernorm", "gate_proj": "post_attention_layernorm", "down_proj": "up_proj"}


@pytest.mark.parametrize(
    ("architecture", "changes", "expected"),
    [
        # Its values have fewer heads than its queries, so they can't take a factor for each channel.
        ("llama", {}, LLAMA),
        ("llama", {"dtype": "bfloat16"}, LLAMA),
        ("llama", {"num_key_value_heads": 4}, {**LLAMA, "o_proj": "v_proj"}),
        ("llama", {"num_key_value_heads": 4, "attn_implementation": "eager"}, {**LLAMA, "o_proj": "v_proj"}),
        (
            "opt",
            {},
            {"k_proj": "self_attn_layer_norm", "out_proj": "v_proj", "fc1": "final_layer_norm", "fc2": "fc1"},
        ),
        ("gpt2", {}, {"c_attn": "ln_1", "c_fc": "ln_2"}),
        # Its norms multiply by one plus their weight.
        ("gemma3_text", {"num_hidden_layers": 2}, {"down_proj": "up_proj"}),
        # Its last norm's result is a hidden state, though only a layer reads it.
        ("bert", {}, {"dense": "value"}),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_targets_in_transformers_models(architecture, changes, expected, mode):
    with mode():
        model = causal(architecture, **{"num_hidden_layers": 1, **changes})
    found = {group[0].path: target for group, target in targets_of(model, IDS).items() if target}
    assert {path.split(".")[-1]: target.split(".")[-1] for path, target in found.items()} == expected
    assert not any("LayerNorm" in target for target in found.values())


@given(STRUCTURES)
def test_folding_into_a_target_changes_no_output(blocks):
    model, x = Structure(blocks).double(), torch.randn(8, WIDTH).double()
    wanted = model(x)
    found = targets_of(model.float(), x.float())
    model.double()
    for group, target in ((group, target) for group, target in found.items() if target):
        scales = 0.5 + torch.rand(WIDTH)
        for parameter in model.get_submodule(target).parameters():
            parameter.movedim(0, -1).mul_(scales)
        for weight in group:
            weight.parameter.div_(scales)
    torch.testing.assert_close(model(x), wanted)


class Faint(nn.Sequential):
    """A residual block with a small layer scale."""

    def forward(self, x):
        return x + 1e-4 * super().forward(x)


@pytest.mark.parametrize(("between", "expected"), [(nn.ReLU, "0.0"), (nn.Tanh, None)])
def test_a_faint_branch_does_not_hide_a_nonlinear_function(between, expected):
    model = nn.Sequential(Faint(nn.Linear(64, 64), between(), nn.Linear(64, 64)))
    assert list(targets_of(model, torch.randn(64, 64)).values())[-1] == expected


class TiedAutoencoder(nn.Sequential):
    def forward(self, x):
        return self[0](x).relu() @ self[0].weight


def test_a_weight_that_is_also_read_directly_gets_no_factor():
    model, x = TiedAutoencoder(nn.Linear(64, 64)).requires_grad_(False), torch.randn(512, 64)
    x[:, :4] *= 50
    model[0].weight[:, :4] /= 50
    # GPTQ may move a value by more than half a step.
    step = model[0].weight.abs().max() / 127
    assert (quantize(model, "w8a8", [x], target="sm120")[0].weight - model[0].weight).abs().max() < 3 * step


class NormTwice(nn.Sequential):
    def forward(self, x):
        return super().forward(x) + self[0][0](x)


def test_a_norm_that_is_also_called_outside_its_block_is_no_target():
    model = NormTwice(nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64)))
    assert list(targets_of(model, torch.randn(8, 64)).values()) == [None]
