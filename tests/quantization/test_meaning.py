"""The quantized copy means what the float model meant: in every module, and through every method."""

import copy
import inspect
import pickle
from collections import defaultdict

import peft
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests.helpers.language_models import IDS, causal
from tests.helpers.structures import STRUCTURES, WIDTH, Structure
from tests.helpers.support import Function, decibels, mlp
from trt_quant import TrtQuantWarning, autoquant, evaluate, quantize


def observed(model, *inputs):
    """The output, and each module's weight and the first input and result of each of its calls."""
    seen = defaultdict(list)
    for path, module in model.named_modules():

        def see(_, args, output, path=path):
            seen[path].extend([args[0], output[0] if isinstance(output, tuple) else output])

        module.register_forward_hook(see)
        if hasattr(module, "weight"):
            seen[f"{path}.weight"] = [module.weight]
    last, sides = model(*inputs)
    return {**seen, "output": [last, *sides]}


# Scales that leak give under 10 dB. INT8 has 42 dB on a Gaussian and INT4 20, less what a chain adds.
@given(STRUCTURES, st.sampled_from([("w8a8", 24), ("w8a8-fp8", 17), ("int4", 11)]))
def test_every_module_computes_what_it_did(blocks, recipe_and_least_db):
    recipe, least_db = recipe_and_least_db
    model, (seen, unseen) = Structure(blocks), torch.randn(2, 4, 128, WIDTH)
    small = quantize(model, recipe, [seen], target="sm89")
    found = observed(small, unseen, True)
    for name, values in observed(model, unseen, True).items():
        for wanted, got in zip(values, found[name], strict=True):
            assert decibels(wanted, got) > least_db, name


@pytest.mark.parametrize("recipe", ["w8a8", "int4"])
def test_berts_hidden_states_and_norms_are_the_float_models(recipe):
    model = causal("bert", num_hidden_layers=1, initializer_range=0.02)
    norms = {path: one for path, one in model.named_modules() if isinstance(one, nn.LayerNorm)}
    for norm in norms.values():
        norm.weight[::16] += 12
    small = quantize(model, recipe, [IDS], target="sm89")
    wanted, got = (one(IDS, output_hidden_states=True).hidden_states[-1] for one in (model, small))
    assert decibels(wanted, got) > 30
    assert all(
        torch.equal(small.get_submodule(path).weight.float(), one.weight) for path, one in norms.items()
    )


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32))
        self.decoder, self.mixing = nn.Linear(32, 32), nn.Parameter(torch.randn(32, 32))

    def forward(self, x):
        return self.decode(self.encoder(x))

    def decode(self, codes, log=None):
        if log is not None:
            log.append(codes.dtype)
        return self.decoder(codes @ self.mixing)

    def twice(self, x):
        return {"result": self(self(x) @ self.mixing / 6)}

    def of_prices(self, prices):
        return self(prices / 1e6) * 1e6

    def into(self, x, out):
        out.copy_(self(x))

    def from_ones(self, rows):
        return self.decoder(torch.ones(rows, 32))


def test_a_16_bit_copy_takes_and_returns_fp32_through_every_method_and_part():
    model, x = Autoencoder().requires_grad_(False), torch.randn(256, 32)
    small = quantize(model, "w8a8", [x], target="sm89")
    calls = [
        lambda one: one.decode(x),
        lambda one: one.twice(x)["result"],
        lambda one: one.from_ones(2),
        lambda one: one.of_prices(x * 1e6),
        lambda one: one.into(x, out := torch.zeros_like(x)) or out,
        lambda one: one.encoder(x) @ one.decoder.weight.T,
        lambda one: one.encoder[1](x),
        lambda one: one.decoder.forward(x),
    ]
    for again in (small, copy.deepcopy(small), pickle.loads(pickle.dumps(small))):
        for call in calls:
            assert call(again).dtype == torch.float32
            assert decibels(call(model), call(again)) > 28
    log = []
    small.decode(x, log)
    small.encoder[1].register_forward_hook(lambda _, args, output: log.append(output.dtype))
    small(x)
    assert [*log[:2], small.encoder(x.half()).dtype] == [torch.float32, torch.float16, torch.float16]
    assert inspect.signature(small.decode) == inspect.signature(model.decode)
    assert decibels(small(x), torch.compile(small, backend="eager", fullgraph=True)(x)) > 60
    for call in (small.decode, small):
        with pytest.warns(TrtQuantWarning, match="result is not finite. It computes in FP16"):
            call(x * 1e5)
    assert small.float().decode(x).dtype == torch.float32


def test_whisper_generates_from_fp32_features():
    sizes = {f"{side}_layers": 1 for side in ("encoder", "decoder")} | {"d_model": 48, "num_mel_bins": 16}
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0)
    config = transformers.WhisperConfig(
        vocab_size=64, max_source_positions=16, begin_suppress_tokens=None, **sizes, **tokens
    )
    model, features = transformers.WhisperForConditionalGeneration(config).eval(), torch.randn(4, 16, 32)
    data = [{"input_features": features, "decoder_input_ids": torch.randint(64, (4, 8))}]
    small = quantize(model, "w8a8-fp8", data, target="sm89")
    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    wanted, got = (one.generate(features, **options).logits[0] for one in (model, small))
    assert small.dtype == torch.float16
    assert decibels(wanted, got) > 20


def test_16_bits_are_judged_on_every_batch():
    def forward(self, x):
        # In FP16 the squares overflow beyond 256, and they are no module's result.
        hidden = self.first(x)
        return self.last(hidden * hidden.square().mean(-1, keepdim=True).rsqrt())

    model = Function(forward, first=nn.Linear(64, 64), last=nn.Linear(64, 64))
    data = [torch.randn(64, 64) * size for size in (60, 300)]
    small = quantize(model, "w8a8", data, target="sm89")
    assert small.last.weight.dtype == torch.bfloat16
    assert decibels(model(data[1]), small(data[1])) > 30


def test_a_model_with_no_float_parameter_knows_its_type_and_device():
    small = quantize(causal("olmo", num_hidden_layers=1), "int8")
    assert (small.dtype, small.device, small.lm_head.weight.dtype) == (
        torch.float32,
        IDS.device,
        torch.float32,
    )
    assert small.generate(IDS, max_new_tokens=1).shape == (3, 8)
    assert small.bfloat16().dtype == small.lm_head.weight.dtype == torch.bfloat16
    assert all(tensor.numel() for tensor in small.state_dict().values())
    small.load_state_dict(small.state_dict())
    assert all(one.numel() for one in quantize(causal(num_hidden_layers=1), "int8").parameters())


def mixture(**parts):
    return nn.ModuleDict({"layer": Function(None, **parts), "other": nn.Linear(64, 64)})


def experts(count=16):
    return nn.ModuleList(nn.Linear(64, 64) for _ in range(count))


@pytest.mark.parametrize(
    ("make", "routers"),
    [
        (lambda: causal("phimoe", num_hidden_layers=1, num_key_value_heads=2), {"mlp.router"}),
        (lambda: mixture(pick=nn.Linear(64, 16), nets=experts()), {"layer.pick"}),
        (lambda: mixture(pick=nn.Linear(64, 16), stack=torch.randn(16, 64, 64)), {"layer.pick"}),
        (lambda: mixture(gate=nn.Linear(64, 2), expert_a=nn.Linear(64, 64)), {"layer.gate"}),
        (
            lambda: mixture(pick=nn.Sequential(nn.Linear(64, 32), nn.Linear(32, 16)), nets=experts()),
            {"pick.0", "pick.1"},
        ),
        (lambda: mixture(routers=experts(2), layers=nn.ModuleList([experts(2)])), {"routers.0", "routers.1"}),
        (lambda: nn.ModuleDict({"pick": nn.Linear(64, 16), "nets": experts()}), {"pick"}),
        (lambda: mixture(gates=nn.ModuleList([nn.Linear(64, 16)]), experts=experts()), {"gates.0"}),
        (
            lambda: mixture(switch=nn.Linear(64, 2), expert_0=mlp(64, 64), expert_1=mlp(64, 64)),
            {"layer.switch"},
        ),
        (lambda: mixture(gate=nn.Linear(64, 16), fused=nn.Linear(64, 1024)), {"layer.gate"}),
        (lambda: mixture(pick=nn.Linear(64, 17), experts=experts().append(nn.Identity())), {"layer.pick"}),
        (lambda: mixture(stem=nn.Linear(64, 16), blocks=experts()), set()),
        (lambda: mixture(router_backbone=mlp(64, 64, 64), head=nn.Linear(64, 8)), set()),
        (lambda: mixture(gate=nn.Linear(64, 32), up=nn.Linear(64, 32)), set()),
        (lambda: mixture(gate=nn.Linear(64, 128), up=nn.Linear(64, 128)), set()),
        (lambda: mixture(router=Function(None, experts=experts(2))), set()),
    ],
)
def test_routers_stay_float(make, routers):
    layers = {
        path: one for path, one in quantize(make(), "int8").named_modules() if isinstance(one, nn.Linear)
    }
    in_float = [path for path, layer in layers.items() if "weight" in layer._parameters]
    assert {".".join(path.split(".")[-2:]) for path in in_float} == routers


def test_autoquant_leaves_a_router_float_too():
    model = Function(
        lambda self, x: self.nets[0](x) * self.pick(x)[:, :1], pick=nn.Linear(64, 4), nets=experts(4)
    )
    small = autoquant(model, [torch.randn(8, 64)], min_sqnr_db=10, target="sm89")
    assert (hasattr(small.pick, "weight_packed"), hasattr(small.nets[0], "weight_packed")) == (False, True)


def test_experts_with_an_adapter_stay_float():
    base = causal(
        "qwen3_moe", num_hidden_layers=1, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32
    )
    targets = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, init_lora_weights=False, **targets)).eval()
    with pytest.warns(TrtQuantWarning, match="gate_up_proj and 1 more stay float under their adapter"):
        small = quantize(model, "int8")
    assert decibels(model(IDS).logits, small(IDS).logits) > 20


def test_rwkv_which_would_rescale_its_weights_is_unchanged():
    model = causal("rwkv", num_hidden_layers=7, attention_hidden_size=64)
    before = copy.deepcopy(model.state_dict())
    small = quantize(model, "int8", [IDS])
    found = evaluate(small, model, [IDS])
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert min(found.sqnr_db, decibels(model(IDS).logits, small(IDS).logits)) > 25
