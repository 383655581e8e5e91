"""Each block's statistics must be those of the whole model's run, however the blocks are wired."""

import weakref

import pytest
import torch
from torch import nn

from tests.helpers.language_models import IDS, causal
from tests.helpers.support import Function, mlp
from trt_quant import quantize
from trt_quant.common.progress import Progress
from trt_quant.data.batches import Batch
from trt_quant.quantization.calibration import Calibration
from trt_quant.quantization.folding import FoldTargets
from trt_quant.quantization.half_precision import PeakActivation
from trt_quant.quantization.weights import find_weights


class Block(nn.Sequential):
    gain = 1

    def forward(self, x):
        return super().forward(x * self.gain)


def chain(self, x):
    for block in self.blocks:
        x = block(x)
    return x


def with_skips(self, x):
    first = self.blocks[0](x)
    return self.blocks[2](self.blocks[1](first) + first)


def in_place(self, x):
    for block in self.blocks:
        x = block(x).mul_(3)
    return x


def twice(self, x):
    return chain(self, chain(self, x))


def with_state(self, x):
    for number, block in enumerate(self.blocks):
        block.gain = 1 + 4 * number
        x = block(x)
    return x


def from_outside(self, x):
    return chain(self, self.blocks[1][0](5 * x))


def blocks_of(model, batches):
    batches = [Batch((x,), {}) for x in batches]
    return Calibration(model, find_weights(model), batches, PeakActivation()).blocks(Progress())


@pytest.mark.parametrize("wiring", [chain, with_skips, in_place, twice, with_state, from_outside])
def test_the_statistics_are_those_of_whole_runs(wiring):
    model, batches = (
        Function(wiring, blocks=nn.ModuleList(Block(*mlp(8, 8, 8)) for _ in range(3))),
        torch.randn(2, 16, 8),
    )
    found = {g.weights[0].path: g.statistics for part in blocks_of(model, batches) for g in part}
    seen = {path: [] for path in found}
    for path, inputs in seen.items():
        model.get_submodule(path).register_forward_pre_hook(
            lambda _, args, to=inputs: to.append(args[0].clone())
        )
    for x in batches:
        model(x)
    assert len(found) == 6
    for path, statistics in found.items():
        rows, held = torch.cat(seen[path]).detach(), statistics.sample.cpu()
        torch.testing.assert_close(statistics.amax.cpu(), rows.abs().amax(0))
        torch.testing.assert_close(
            statistics.gram.cpu() + held.t() @ held, rows.t() @ rows, rtol=1e-4, atol=1e-4
        )


def test_the_model_runs_once_and_a_blocks_statistics_go_with_it():
    model, runs, held = causal(num_hidden_layers=4), [], []
    model.register_forward_pre_hook(lambda *_: runs.append(1))
    seen = weakref.WeakSet()
    for block in blocks_of(model, [IDS, IDS]):
        seen.update(group.statistics for group in block if group.statistics)
        held.append(len(seen))
    assert len(runs) == 2
    # The head's, and then four inputs in each block.
    assert held[1:] == [held[1]] * 4
    assert held[1] <= 8


@pytest.mark.parametrize(
    ("architecture", "expected"),
    [
        # Its values have fewer heads than its queries, so they can't take a factor for each channel.
        (
            "llama",
            {
                "q_proj": "input_layernorm",
                "o_proj": None,
                "gate_proj": "post_attention_layernorm",
                "down_proj": "up_proj",
            },
        ),
        (
            "opt",
            {"k_proj": "self_attn_layer_norm", "out_proj": "v_proj", "fc1": "final_layer_norm", "fc2": "fc1"},
        ),
        # Its norms multiply by one plus their weight.
        ("gemma3_text", {"q_proj": None, "o_proj": None, "gate_proj": None, "down_proj": "up_proj"}),
    ],
)
def test_which_module_absorbs_a_factor(architecture, expected):
    model = causal(architecture)
    weights, batches = find_weights(model), [Batch((IDS,), {})]
    _, block, *_ = Calibration(model, weights, batches, PeakActivation()).blocks(Progress())
    targets = FoldTargets(model, weights, batches)
    found = {group.weights[0].name.split(".")[-2]: targets.of(group.weights) for group in block}
    assert {name: path and path.split(".")[-1] for name, path in found.items()} == expected


class Faint(nn.Sequential):
    """A residual block with a small layer scale."""

    def forward(self, x):
        return x + 1e-4 * super().forward(x)


@pytest.mark.parametrize(("between", "expected"), [(nn.ReLU, "0.0"), (nn.Tanh, None)])
def test_a_faint_branch_does_not_hide_a_nonlinear_function(between, expected):
    model = nn.Sequential(Faint(nn.Linear(64, 64), between(), nn.Linear(64, 64)))
    weights = find_weights(model)
    assert FoldTargets(model, weights, [Batch((torch.randn(64, 64),), {})]).of(weights[-1:]) == expected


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


def test_a_norm_that_is_also_called_outside_its_block_absorbs_no_factor():
    model = NormTwice(nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64))).requires_grad_(False)
    model[0][0].weight[:4] *= 30
    model[0][1].weight[:, :4] /= 30
    assert torch.equal(quantize(model, "int4", [torch.randn(128, 64)])[0][0].weight, model[0][0].weight)
