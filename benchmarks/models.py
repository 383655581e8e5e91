"""The models, each with inputs of a realistic shape and content."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

TEXT = (
    "The harbour town had one bakery, and it opened at five. By six the fishermen had bought most of the "
    "bread, and by seven the children on their way to school had bought the rest. The baker slept in the "
    "afternoon, when the boats came back and the gulls made the most noise. Nobody knew how she managed it. "
    "In winter the road over the hills was often closed, so the flour came by sea, in sacks that smelled of "
    "salt and diesel. People said that this was why her bread tasted better than any in the city. She said "
    "that it was the oven, which her grandfather had built from the bricks of the old lighthouse, and which "
    "had not been allowed to go cold in sixty years."
)


@dataclass(frozen=True)
class Workload:
    """`items` is what throughput counts in one call: images, or tokens."""

    model: nn.Module
    inputs: tuple[Tensor, ...]
    items: int
    is_language_model: bool = False


@dataclass(frozen=True)
class Model:
    suite: str
    load: Callable[[], Workload]


def _photographs(size: int = 224, count: int = 8) -> Tensor:
    """Crops of scikit-learn's two sample photographs."""
    from sklearn.datasets import load_sample_images

    images = [torch.tensor(image).permute(2, 0, 1) for image in load_sample_images().images]
    crops = [images[n % 2][:, 25 * n : 25 * n + size, 55 * n : 55 * n + size] for n in range(count)]
    return torch.stack(crops) / 127.5 - 1


def _timm(name: str) -> Workload:
    import timm

    images = _photographs()
    return Workload(timm.create_model(name, pretrained=True), (images,), len(images))


def _hugging_face(name: str, task: str) -> Workload:
    import transformers

    model = getattr(transformers, task).from_pretrained(name, dtype=torch.float16)
    if "Image" in task:
        images = _photographs()
        return Workload(model, (images,), len(images))
    model.config.use_cache = False
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids[:, :128]
    return Workload(model, (ids,), ids.numel(), "CausalLM" in task)


def _random_llama(layers: int, width: int, inner: int, vocabulary: int) -> Workload:
    import transformers

    config = transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=inner,
        num_attention_heads=width // 64,
        num_key_value_heads=width // 256,
        vocab_size=vocabulary,
        tie_word_embeddings=True,
        use_cache=False,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16)
    return Workload(model, (torch.randint(vocabulary, (1, 16)),), 16)


def _mlp() -> Workload:
    model = nn.Sequential(nn.Linear(1024, 2048), nn.ReLU(), nn.Linear(2048, 1024))
    return Workload(model, (torch.randn(8, 1024),), 8)


def _torchbench(name: str) -> Workload:
    benchmark: Any = importlib.import_module(f"torchbenchmark.models.{name}").Model(test="eval", device="cpu")
    model, inputs = benchmark.get_module()
    return Workload(model, tuple(inputs), len(inputs[0]))


MODELS = {
    "mlp": Model("synthetic", _mlp),
    "llama-3": Model("synthetic", lambda: _random_llama(3, 512, 1024, 1024)),
    "llama-30": Model("synthetic", lambda: _random_llama(30, 512, 1024, 1024)),
    "llama-1b": Model("synthetic", lambda: _random_llama(16, 2048, 8192, 32000)),
    "resnet50": Model("timm", lambda: _timm("resnet50.a1_in1k")),
    "vit": Model(
        "huggingface", lambda: _hugging_face("google/vit-base-patch16-224", "AutoModelForImageClassification")
    ),
    "bert": Model(
        "huggingface", lambda: _hugging_face("google-bert/bert-base-uncased", "AutoModelForMaskedLM")
    ),
    "minilm": Model(
        "huggingface", lambda: _hugging_face("sentence-transformers/all-MiniLM-L6-v2", "AutoModel")
    ),
    "distilgpt2": Model(
        "huggingface", lambda: _hugging_face("distilbert/distilgpt2", "AutoModelForCausalLM")
    ),
    "smollm2": Model(
        "huggingface", lambda: _hugging_face("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM")
    ),
}
if importlib.util.find_spec("torchbenchmark"):
    for _name in ("resnet18", "mobilenet_v2", "squeezenet1_1", "hf_Albert"):
        MODELS[f"torchbench-{_name}"] = Model("torchbench", lambda name=_name: _torchbench(name))


def load(name: str) -> Workload:
    """In FP16 and eval mode."""
    torch.manual_seed(0)
    found = MODELS[name].load()
    inputs = tuple(tensor.half() if tensor.is_floating_point() else tensor for tensor in found.inputs)
    return Workload(found.model.half().eval(), inputs, found.items, found.is_language_model)
