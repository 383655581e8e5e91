"""A packed layer's ``weight`` reads like any tensor, and refuses every write."""

import copy
import operator
import pickle

import peft
import pytest
import torch
from torch import nn

from tests.helpers.support import mlp
from trt_quant import TrtQuantError, quantize


@pytest.fixture(scope="module")
def layer():
    return quantize(nn.Linear(16, 16), "int8")


@pytest.mark.parametrize(
    "write",
    [
        lambda layer: layer.weight.zero_(),
        lambda layer: operator.iadd(layer.weight.data, 1),
        lambda layer: operator.setitem(layer.weight, 0, 1),
        lambda layer: layer.weight.detach().T[:2].float().copy_(torch.ones(2, 16)),
        lambda layer: layer.weight.chunk(2)[1].mul_(2),
        lambda layer: setattr(layer.weight, "data", torch.ones(16, 16)),
        lambda layer: setattr(layer, "weight", nn.Parameter(torch.ones(16, 16))),
        lambda layer: torch.add(layer.weight, 1, out=layer.weight),
        lambda layer: torch._foreach_mul_([layer.weight], 2),
        lambda layer: nn.init.xavier_uniform_(layer.weight),
        lambda layer: layer.reset_parameters(),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_raises(layer, write, mode):
    with mode(), pytest.raises(TrtQuantError, match=r"Linear\.weight: it is quantized"):
        write(layer)


def test_copies_and_results_are_plain(layer):
    weight = layer.weight
    for own in (weight.clone(), weight * 1, copy.deepcopy(weight), pickle.loads(pickle.dumps(weight))):
        assert type(own) is torch.Tensor
        assert torch.equal(own.add_(1), torch.empty(16, 16).copy_(weight) + 1)
    assert (weight.shape.numel(), weight.max(0).values.shape, repr(weight)[:7]) == (256, (16,), "tensor(")
    assert torch.equal(weight.where(weight > 0, 0), weight.relu())
    assert f"{weight[0, 0]:.3f}" == f"{weight[0, 0].item():.3f}"
    assert not nn.Parameter(layer.weight).data.zero_().any()
    with pytest.raises(ValueError, match="read-only"):
        weight.numpy()[0] = 0


def test_a_mask_may_be_applied_again():
    model, mask = nn.Conv1d(16, 16, 3), torch.tensor([1.0, 1.0, 0.0])
    model.weight.data *= mask
    small = quantize(model, "int8")
    small.weight.data *= mask
    with pytest.raises(TrtQuantError, match="can't be written"):
        small.weight.data *= mask.flip(0)


def test_merging_an_adapter_raises_and_keeps_it():
    model = peft.get_peft_model(mlp(16, 16), peft.LoraConfig(target_modules=["0"], init_lora_weights=False))
    small, x = quantize(model, "int8"), torch.randn(4, 16)
    wanted = small(x)
    with pytest.raises(TrtQuantError, match="merge its adapter, and then quantize"):
        small.merge_and_unload()
    assert torch.equal(small(x), wanted)
