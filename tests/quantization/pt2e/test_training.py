import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torchao.quantization.pt2e import disable_observer
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

from tests.helpers.pt2e import Block, prepared
from tests.helpers.support import build, decibels, mlp, modes

both_formats = pytest.mark.parametrize("format", ["int8", "fp8"])


def train(model, images, labels, epochs, rate):
    optimizer = torch.optim.Adam(model.parameters(), rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for _ in range(epochs):
        for batch in torch.randperm(len(images)).split(50):
            optimizer.zero_grad()
            F.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
        schedule.step()


@pytest.fixture(scope="module")
def digits():
    torch.manual_seed(0)
    data = load_digits()
    order = torch.randperm(len(data.target))
    images, labels = torch.tensor(data.images).float()[order, None] / 16, torch.tensor(data.target)[order]
    model = nn.Sequential(
        nn.Conv2d(1, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2), Block(32, 32),
        nn.Flatten(), nn.Linear(288, 32), nn.ReLU(), nn.Linear(32, 10),
    )  # fmt: skip
    train(model, images[:1200], labels[:1200], 6, 3e-3)
    return model.eval(), (images[:1200], labels[:1200]), (images[1200:], labels[1200:])


@pytest.mark.slow
@both_formats
def test_qat_on_digits_ends_within_a_point_of_float(format, digits):
    model, training, (images, labels) = digits
    graph = prepared(model, training[0][:50], format=format, qat=True)
    train(graph, *training, 2, 3e-4)
    converted = convert_pt2e(graph)
    compiled = build(converted, images[:50])
    padded = F.pad(images, (0, 0, 0, 0, 0, 0, 0, -len(images) % 50))
    logits = torch.cat([compiled.simulate(batch) for batch in padded.split(50)])[: len(images)]
    in_float, simulated = ((out.argmax(1) == labels).float().mean().item() for out in (model(images), logits))
    print(f"{format}: {in_float:.2%} in float, {simulated:.2%} after QAT")
    assert in_float > 0.97
    assert simulated >= in_float - 0.01
    assert [mode == "float" for mode in modes(compiled)] == [True, False, False, False, True]


@both_formats
def test_training_rounds_and_passes_gradients_through(format):
    model, x = mlp(32, 32), torch.randn(16, 32)
    graph = prepared(model, x, format=format, qat=True)
    assert 20 < decibels(model(x), graph(x)) < 50
    graph.apply(disable_observer)
    x[0, 0] = 100
    graph(x.requires_grad_()).sum().backward()
    assert x.grad[0, 0] == 0
    assert decibels(model[0].weight.sum(0).expand(15, 32), x.grad[1:]) > 25
    assert all(parameter.grad.any() for parameter in graph.parameters())


@both_formats
def test_converting_keeps_what_was_trained(format):
    """An unusual epsilon and negative gains, which a careless fold gets wrong."""
    model = nn.Sequential(nn.Conv2d(32, 32, 3), nn.BatchNorm2d(32, eps=0.3))
    model[1].weight.data.normal_()
    graph = prepared(model, x := torch.randn(4, 32, 8, 8), format=format, qat=True)
    assert decibels(model(x), graph(x)) > 25
    model.eval()
    with torch.no_grad():
        assert decibels(model(x), convert_pt2e(graph)(x)) > 25


def test_training_resumes_from_a_state_dict():
    model, x = mlp(32, 32, 32), torch.randn(16, 32)
    first, second = (prepared(model, x, qat=True, calibration="histogram") for _ in range(2))
    first(3 * x)
    second.load_state_dict(first.state_dict())
    assert torch.equal(convert_pt2e(first)(x), convert_pt2e(second)(x))
