"""The sweep's cases, named ``causal/llama``, ``encoder/bert`` or ``timm/resnet``, and their random models."""

import contextlib
import itertools
import re

import timm
import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto

from benchmarks.sweep.configs import VOCABULARY, generating_config, small_config

BATCH, LENGTH = 2, 16
_MOST_PARAMETERS = 60_000_000
_SIZE_WORDS = "atto|zepto|femto|pico|nano|xxs|xxt|micro|tiny|xs|mini|ti|t|b0|n0|small|s|lite|base"


class TooLarge(Exception):
    pass


def case_names():
    causal, masked = (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    )
    return [
        *(f"causal/{name}" for name in causal if name not in masked),
        *(f"encoder/{name}" for name in masked),
        *(f"timm/{name}" for name in timm.list_modules()),
    ]


def build(case):
    """Return the case's float model, and example keyword arguments for it."""
    torch.manual_seed(0)
    group, name = case.split("/")
    model, inputs = _timm_model(name) if group == "timm" else _transformers_model(group, name)
    return model.eval().requires_grad_(False), inputs


def build_for_generating(case):
    """Return a causal case's float model, which never ends a text and whose logits depend on its cache."""
    torch.manual_seed(0)
    model = _from_config(transformers.AutoModelForCausalLM, generating_config(case.split("/")[1]))
    # With the usual small weights, attention is nearly uniform, and the layers add little to the embedding.
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and not name.endswith("A_log"):
            nn.init.normal_(weight, std=0.5 if "conv" in name and weight.ndim == 3 else 0.125)
    model.generation_config.update(eos_token_id=None, forced_eos_token_id=None, use_cache=True)
    return model.eval().requires_grad_(False)


def _from_config(auto, config):
    with torch.device("meta"):
        if (count := auto.from_config(config).num_parameters()) > _MOST_PARAMETERS:
            raise TooLarge(f"the smallest config found has {count:,} parameters")
    return auto.from_config(config).float()


def _transformers_model(group, name):
    auto = transformers.AutoModelForCausalLM if group == "causal" else transformers.AutoModelForMaskedLM
    model = _from_config(auto, small_config(name))
    for module in model.modules():
        if getattr(getattr(module, "config", None), "use_cache", False):
            module.config.use_cache = False
    ids = torch.randint(3, VOCABULARY, (BATCH, LENGTH))
    return model, {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def _timm_model(family):
    name = _smallest(family)
    with torch.device("meta"):
        config = timm.create_model(name).pretrained_cfg
    channels, side, _ = config["input_size"]
    for size in [small for small in (64, 128) if small < side] + [side]:
        images = torch.randn(BATCH, channels, size, size)
        resized = {"img_size": size} if config.get("fixed_input_size") and size != side else {}
        with contextlib.suppress(Exception if size != side else ()):
            model = timm.create_model(name, num_classes=10, **resized).eval()
            if _drop_repeated_blocks(model, images) or _runs(model, images):
                break
    return model, {"x": images}


def _smallest(family):
    """Return the member with the fewest parameters, among a few whose names suggest a small size."""

    def smallness(name):
        words = _SIZE_WORDS.split("|")
        found = [words.index(word) for word in name.split("_") if word in words]
        return min(found, default=len(words)), [int(number) for number in re.findall(r"\d+", name)]

    def parameters(name):
        with contextlib.suppress(Exception), torch.device("meta"):
            return sum(parameter.numel() for parameter in timm.create_model(name).parameters())
        return float("inf")

    return min(sorted(timm.list_models(module=family), key=smallness)[:2], key=parameters)


def _drop_repeated_blocks(model, images):
    """Keep one of each run of equal blocks, if the model still runs then. Return whether it does."""

    def outline(block):
        kinds = [type(part) for part in block.modules()]
        # Every other block of a Swin shifts its windows, which no weight shows.
        return kinds, [one.shape for one in block.parameters()], getattr(block, "shift_size", None)

    removed = {}
    for stack in [module for module in model.modules() if isinstance(module, nn.Sequential | nn.ModuleList)]:
        runs = itertools.groupby(stack._modules.items(), lambda item: outline(item[1]))
        kept = [next(run) for _, run in runs]
        removed[stack] = stack._modules
        is_numbered = all(name.isdigit() for name, _ in kept)
        stack._modules = {str(i) if is_numbered else name: block for i, (name, block) in enumerate(kept)}
    if not (runs := _runs(model, images)):
        for stack, blocks in removed.items():
            stack._modules = blocks
    return runs


def _runs(model, images):
    with contextlib.suppress(Exception), torch.no_grad():
        return model(images[:1]) is not None
    return False
