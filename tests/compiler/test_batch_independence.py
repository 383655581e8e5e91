"""Each verdict is held against the model itself, run on a batch and on its rows one by one."""

import pytest
import torch
import torch.nn.functional as F
import torchvision
import transformers
from torch import nn
from torch.utils import _pytree as pytree

import trt_quant
from tests.helpers.support import Function
from trt_quant.compiler.batch_independence import where_rows_mix
from trt_quant.compiler.export.examples import make_examples
from trt_quant.compiler.export.exporting import export
from trt_quant.compiler.options import Options
from trt_quant.compiler.passes.order import lower


def analyse(model, *inputs):
    """Lower the model for batches of 1 to 8, with no build."""
    specs = [
        trt_quant.Input(min_shape=(1, *x.shape[1:]), max_shape=(8, *x.shape[1:]), dtype=x.dtype)
        for x in inputs
    ]
    with torch.no_grad():
        exported = export(model.eval(), make_examples(model, specs, None, None), [])
        return where_rows_mix(lower(exported, Options.parse("sm120"))[0])


def rows_are_independent(model, x):
    with torch.no_grad():
        together, alone = pytree.tree_leaves(model(x)), [pytree.tree_leaves(model(row[None])) for row in x]
    return all(
        torch.allclose(a, torch.cat(rows), atol=1e-5) for a, *rows in zip(together, *alone, strict=True)
    )


def positions(x):
    return torch.arange(x.shape[0])


MIXING = {
    "pairwise": lambda m, x: (x[:, 0] @ x[:, 0].T).sum(1),
    "covariance": lambda m, x: x[:, 0] @ (x[:, 0].T @ x[:, 1]),
    "position": lambda m, x: x + positions(x)[:, None, None],
    "table by position": lambda m, x: x + m.table[: x.shape[0], None],
    "embedding by position": lambda m, x: x + F.embedding(positions(x), m.table)[:, None],
    "index by position": lambda m, x: x + m.table[positions(x)][:, None],
    "count": lambda m, x: x * x.shape[0],
    "count as a fill": lambda m, x: x + torch.full_like(x, x.numel()),
    "count as a sum": lambda m, x: x + torch.ones_like(x).sum(0),
    "reversed": lambda m, x: x[x.shape[0] - 1 - positions(x)],
    "zeros as an index": lambda m, x: x[torch.zeros_like(positions(x))],
    "positions as flags": lambda m, x: x[positions(x).bool().long()],
    "count of matches": lambda m, x: x * (x > 0).nonzero().shape[0],
    "first row": lambda m, x: x - x[0],
    "first row, expanded": lambda m, x: x[:1].expand_as(x) + 1,
    "by data": lambda m, x: x[(x[:, 0, 0] * 0).long()],
    "gathered": lambda m, x: x.gather(0, (x * 0).long()),
    "selected": lambda m, x: x.index_select(0, (x[:, 0, 0] * 0).long()),
    "flipped": lambda m, x: x.flip(0),
    "running sum": lambda m, x: x.cumsum(0),
    "reshaped across": lambda m, x: x.reshape(4, -1, 4).transpose(0, 1) + 1,
    "transposed and reshaped back": lambda m, x: (x.transpose(0, 1).flatten() + 1).view(-1, 4, 4),
    "two layouts": lambda m, x: (x.flatten(0, 1) + x.transpose(0, 1).flatten(0, 1)).view(-1, 4, 4),
    "rotated": lambda m, x: torch.cat([x, x])[1 : x.shape[0] + 1],
    "padded": lambda m, x: F.pad(x, (0, 0, 0, 0, 1, -1)),
    "convolved": lambda m, x: F.conv1d(x.permute(1, 2, 0), m.kernel, padding=1).permute(2, 0, 1),
    "pooled": lambda m, x: F.avg_pool1d(x.permute(1, 2, 0), 3, 1, 1).permute(2, 0, 1),
    "batch statistics": lambda m, x: F.batch_norm(x, None, None, training=True),
    "triangle": lambda m, x: x[:, 0].tril(),
    "attention": lambda m, x: F.scaled_dot_product_attention(*[x.transpose(0, 1)[None]] * 3)[0].transpose(
        0, 1
    ),
    "sequence first": lambda m, x: m.encoder(x),
}
APART = {
    "heads in the batch": lambda m, x: (x.reshape(-1, 2, 2) @ x.reshape(-1, 2, 2)).softmax(-1).view(-1, 16),
    "sequence first": lambda m, x: m.encoder(x.transpose(0, 1)).transpose(0, 1),
    "own element": lambda m, x: x[positions(x), x[:, 0].argmax(-1)],
    "class token": lambda m, x: torch.cat([m.table[:1].expand(x.shape[0], 1, 4), x], 1).mean(1),
    "convolved": lambda m, x: F.avg_pool1d(F.conv1d(F.pad(x, (1, 2)), m.kernel), 2),
    "ranked": lambda m, x: x.topk(2).values + x.cumsum(1)[:, :, 1:3] + x[:, :, [0, 3]],
    "recurrent": lambda m, x: m.recurrent(x)[0],
    "normalized": lambda m, x: F.group_norm(F.normalize(x, dim=-1), 2) + x.std(1, keepdim=True),
}


@pytest.mark.parametrize(
    ("function", "is_apart"),
    [*((f, False) for f in MIXING.values()), *((f, True) for f in APART.values())],
    ids=[*MIXING, *(f"apart: {name}" for name in APART)],
)
def test_only_independent_rows_are_proven_apart(function, is_apart):
    parts = {"encoder": nn.TransformerEncoderLayer(4, 2, 8), "recurrent": nn.GRU(4, 4, batch_first=True)}
    model = Function(function, table=torch.randn(8, 4), kernel=torch.randn(4, 4, 3), **parts)
    x = torch.randn(3, 4, 4)
    assert rows_are_independent(model, x) == is_apart
    assert (analyse(model, x) is None) == is_apart, analyse(model, x)


SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def masked(model):
    return Function(lambda m, ids: m.inner(ids, (ids > 0).long())[0], inner=model)


LIBRARY_MODELS = {
    "bert": lambda: masked(transformers.BertModel(transformers.BertConfig(vocab_size=16, **SIZES))),
    "llama": lambda: masked(transformers.LlamaModel(transformers.LlamaConfig(vocab_size=16, **SIZES))),
    "vit": lambda: transformers.ViTModel(transformers.ViTConfig(image_size=32, **SIZES)),
    "resnet": lambda: torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1]),
}


@pytest.mark.parametrize("name", LIBRARY_MODELS)
def test_common_models_are_proven_apart(name):
    model = LIBRARY_MODELS[name]()
    x = torch.ones(2, 5, dtype=torch.int64) if isinstance(model, Function) else torch.ones(2, 3, 32, 32)
    assert analyse(model, x) is None
