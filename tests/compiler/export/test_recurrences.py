"""Our forms of the recurrences, against transformers' functions for one token at a time."""

import pytest
import torch
import torch.nn.functional as F
from transformers.models.kimi_linear.modeling_kimi_linear import recurrent_kimi_delta_attention
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from tests.generation.test_hybrids import hybrid
from tests.helpers.language_models import VOCABULARY
from tests.helpers.support import build
from trt_quant import Input
from trt_quant.compiler.export.recurrences import delta_rule


@pytest.mark.parametrize("tokens", [1, 3, 64, 200])
@pytest.mark.parametrize("text", ["random", "one token", "fast decay", "decay by channel"])
def test_the_delta_rule(tokens, text):
    """A repeated token with no decay is the worst case for the inverse."""
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 2, tokens, 2, 16)
    beta, decay = torch.rand(2, tokens, 2), -F.softplus(torch.randn(2, tokens, 2))
    theirs = torch_recurrent_gated_delta_rule
    if text == "one token":
        key, beta, decay = key[:, :1].expand_as(key), torch.ones_like(beta), torch.zeros_like(decay)
    elif text == "fast decay":
        decay = decay * 16
    elif text == "decay by channel":
        decay, theirs = -F.softplus(torch.randn_like(key)), recurrent_kimi_delta_attention
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    options |= {"g": decay, "beta": beta, "initial_state": torch.randn(2, 2, 16, 16)}
    found, expected = (function(query, key, value, **options) for function in (delta_rule, theirs))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["qwen3_5_text", "mamba"])
def test_a_plain_engine_takes_a_range_of_lengths(architecture):
    model = hybrid(architecture, use_cache=False)
    compiled = build(model, Input(min_shape=(1, 2), opt_shape=(1, 8), max_shape=(1, 100), dtype=torch.int64))
    for length in (2, 100):
        ids = torch.randint(VOCABULARY, (1, length), generator=torch.Generator().manual_seed(0))
        torch.testing.assert_close(compiled.simulate(ids).logits, model(ids).logits, rtol=1e-4, atol=1e-4)
