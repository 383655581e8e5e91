"""Rotary embeddings that change with the length of the text."""

import functools

import pytest
import torch

import trt_quant
from tests.helpers.language_models import (
    IDS,
    VOCABULARY,
    assert_generates_alone,
    build,
    causal,
    eager_text,
    tokenizer,
)
from tests.helpers.serving import client_for, serving
from tests.helpers.support import assert_verified
from trt_quant import TrtQuantError

SWITCH = 270
# transformers computes Phi-3's cache again at the switch, and keeps Llama's.
EACH = ["phi3", pytest.param("llama", marks=pytest.mark.slow)]


def long_rope(architecture):
    rope = {"rope_type": "longrope", "factor": 2.0, "short_factor": [1.5] * 8, "long_factor": [3.0] * 8}
    limit = {"original_max_position_embeddings": SWITCH}
    sizes = {"num_hidden_layers": 1, "max_position_embeddings": 2 * SWITCH, "eos_token_id": None}
    return causal(
        architecture, rope_parameters=rope | limit, **sizes, **limit if architecture == "phi3" else {}
    )


@functools.cache
def pair(architecture):
    model = long_rope(architecture)
    return model, build(model, tokenizer=tokenizer(), max_length=300)


def prompt_of(length):
    return torch.randint(1, VOCABULARY, (length,), generator=torch.Generator().manual_seed(length)).tolist()


@pytest.mark.parametrize("architecture", EACH)
def test_each_row_switches_by_its_own_length(architecture):
    """One stays short, two pass the switch while decoding, and one has a first chunk that ends before it."""
    assert_generates_alone(*pair(architecture), [*map(prompt_of, (3, SWITCH - 2, SWITCH, SWITCH + 1))], 5)


@pytest.mark.parametrize("architecture", EACH)
def test_beams_pass_the_switch(architecture):
    model, compiled = pair(architecture)
    ids, options = torch.tensor([prompt_of(SWITCH - 3)]), {"max_new_tokens": 6, "num_beams": 3}
    expected = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
    assert torch.equal(compiled.generate(ids, simulate=True, **options), expected)


def test_a_saved_file_verifies_and_serves(tmp_path):
    model, compiled = pair("phi3")
    compiled.save(tmp_path / "m.trtq", simulator=True)
    loaded = trt_quant.load(tmp_path / "m.trtq")
    assert_verified(model, loaded, IDS)
    prompts = ["~" * (SWITCH - 2), "Bees"]
    assert len(tokenizer()(prompts[0]).input_ids) == SWITCH - 2
    with serving(loaded) as address:
        answer = client_for(address).completions.create(model="tiny", prompt=prompts, max_tokens=8)
    assert [one.text for one in answer.choices] == [eager_text(model, one, 8) for one in prompts]


def test_a_direct_call_switches_for_the_whole_batch():
    model, compiled = pair("phi3")
    ids = torch.tensor([prompt_of(SWITCH + 1)] * 2)
    mask = (torch.arange(SWITCH + 1) < torch.tensor([[9], [SWITCH + 1]])).long()
    found, expected = (
        call(ids, attention_mask=mask).logits[mask.bool()] for call in (compiled.simulate, model)
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_a_position_beyond_the_tables_is_refused():
    with pytest.raises(TrtQuantError, match="position_ids"):
        pair("phi3")[1].simulate(IDS[:1, :1], position_ids=torch.tensor([[300]]))


def test_a_growing_cache_stops_at_the_switch():
    with pytest.raises(TrtQuantError, match=f"max_length .* at most {SWITCH}"):
        build(long_rope("phi3"), max_length=SWITCH + 1, growing_cache=True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
def test_up_to_the_length_at_which_it_changes(kind):
    dynamic = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}, "max_position_embeddings": SWITCH}
    model = long_rope("llama") if kind == "longrope" else causal(eos_token_id=None, **dynamic)
    model(torch.tensor([prompt_of(SWITCH + 99)]))
    assert_generates_alone(model, build(model, max_length=SWITCH), [prompt_of(2), prompt_of(SWITCH - 4)], 4)
