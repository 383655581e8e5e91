"""A loader's labels are no input, and padding is no token."""

import warnings

import pytest
import timm
import torch
from torch import nn

import trt_quant
from tests.helpers.checkpoints import IDS, tiny
from trt_quant import TrtQuantWarning
from trt_quant.data.batches import Batch, without_labels

IMAGES, CLASSES, MASK = torch.randn(2, 3, 16, 16), torch.tensor([0, 1]), torch.ones_like(IDS)
SEQUENCES = torch.randn(5, 2, 8)


class Conditioned(nn.Module):
    def forward(self, x, step=None, return_features=False):
        return x


MODELS = {
    "timm": lambda: timm.create_model("test_vit", img_size=16, depth=1),
    "bert": lambda: tiny("bert"),
    "llama": tiny,
    "vit": lambda: tiny("vit").base_model,
    "torch": lambda: nn.TransformerEncoderLayer(8, 1, 8),
    "own": Conditioned,
}


@pytest.mark.parametrize(
    ("model", "items", "inputs", "warns"),
    [
        ("timm", (IMAGES, CLASSES), 1, False),
        ("timm", (IMAGES, CLASSES, torch.tensor([7, 8])), 1, False),
        ("timm", (IMAGES, torch.eye(2, 3)), 1, True),
        ("timm", (IMAGES, torch.full((2, 16, 16), 4)), 1, True),
        ("timm", (IMAGES, ("cat", "dog")), 1, False),
        ("timm", (IMAGES, IMAGES), 1, True),
        ("timm", (IMAGES, torch.ones(2, 16, 16).long()), 1, True),
        ("timm", (IMAGES, torch.eye(2, 3).bool()), 1, True),
        ("bert", (IDS, MASK, IDS % 5), 2, False),
        ("vit", (IMAGES, CLASSES), 1, False),
        ("bert", (IDS, MASK, CLASSES[:, None]), 2, False),
        ("timm", (IMAGES, torch.zeros(5, 5)), 2, False),
        ("bert", (IDS, CLASSES), 1, False),
        ("bert", (IDS, IDS), 1, True),
        ("bert", (IDS, MASK, CLASSES), 2, False),
        ("bert", (IDS, MASK.float(), MASK), 3, False),
        ("torch", (SEQUENCES, nn.Transformer.generate_square_subsequent_mask(5)), 2, False),
        ("torch", (SEQUENCES, None, torch.zeros(2, 5, dtype=torch.bool)), 3, False),
        ("llama", (IDS, MASK, IDS), 2, False),
        ("llama", (IDS, MASK, IDS.roll(1, 1)), 2, False),
        ("llama", (IDS, MASK, MASK.cumsum(1) + 100), 3, False),
        ("bert", (IDS, MASK, MASK * -100), 2, False),
        ("own", (IMAGES, CLASSES, CLASSES), 2, False),
        ("own", (IMAGES, CLASSES, True), 3, False),
    ],
)
def test_labels_are_dropped_and_inputs_are_not(model, items, inputs, warns):
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert len(without_labels(Batch(items, {}), MODELS[model]()).args) == inputs
    assert any(one.category is TrtQuantWarning for one in caught) == warns


def test_only_real_tokens_count_towards_the_limit(monkeypatch):
    monkeypatch.setattr("trt_quant.api.quantizing._MOST_TOKENS", 20)
    monkeypatch.setattr("trt_quant.api.quantizing._TOKENS_FOR_EACH_INPUT", 0)
    batch = {"input_ids": IDS, "attention_mask": (torch.arange(12) < 3).long().expand(2, 12)}
    with pytest.warns(TrtQuantWarning, match="only the first 24 tokens"):
        trt_quant.quantize(tiny("bert"), "int8", (rest := iter([batch] * 9)), target="sm89")
    assert len(list(rest)) == 4
