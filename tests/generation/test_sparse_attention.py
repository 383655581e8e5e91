"""Sparse attention keeps its indexer's keys beside the KV cache."""

import pytest
import torch

from tests.helpers.language_models import IDS, VOCABULARY, assert_generates_alone, build, causal
from tests.helpers.support import assert_verified


@pytest.mark.slow
def test_texts_shorter_and_longer_than_what_the_indexer_selects():
    sizes = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16}
    sizes |= {"v_head_dim": 16, "num_key_value_heads": 4, "num_hidden_layers": 1, "eos_token_id": None}
    model = causal("deepseek_v32", index_topk=8, index_head_dim=16, **sizes)
    compiled = build(model)
    assert_generates_alone(
        model, compiled, [torch.randint(1, VOCABULARY, (n,)).tolist() for n in (2, 7, 20)], 4
    )
    assert (len(compiled.engines), compiled.report.fallbacks) == (1, [])
    assert_verified(model, compiled, IDS)
