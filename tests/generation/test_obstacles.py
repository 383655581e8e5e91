"""Models whose code would be wrong over a fixed cache, and `verify`'s check of decoding."""

import pytest
import torch

import trt_quant
from tests.helpers.language_models import IDS, VOCABULARY, build, causal, eager_text, pair, tokenizer
from tests.helpers.support import assert_verified, decibels
from trt_quant import TrtQuantWarning
from trt_quant.api.compiled import artifact_of
from trt_quant.generation import compiling, fixed_layers

TEXT = torch.randint(1, VOCABULARY, (1, 300), generator=torch.Generator().manual_seed(0))


def gpt_neo():
    """It has the real window of 256, which it slices from a table by the number of keys."""
    return causal(
        "gpt_neo", num_hidden_layers=1, attention_types=[[["local"], 1]], max_position_embeddings=2048
    )


def llama4(**changes):
    """It scales its queries by the cache's length, in steps of `floor_scale`."""
    changes = {"num_hidden_layers": 1, "no_rope_layers": [0], "max_position_embeddings": 2**14} | changes
    return causal("llama4_text", attn_scale=0.5, **changes)


def has_fixed_cache(compiled):
    return artifact_of(compiled).language_model.has_fixed_cache


def test_a_model_that_makes_its_own_mask_gets_a_growing_cache():
    model = gpt_neo()
    with pytest.warns(TrtQuantWarning, match=r"growing cache.*attn.attention takes the cache's size"):
        compiled = build(model)
    assert decibels(model(TEXT).logits, compiled.simulate(TEXT).logits) > 80
    assert_verified(model, compiled, IDS)


@pytest.mark.slow
def test_its_whole_context_is_refused_with_the_length_that_works():
    with pytest.raises(trt_quant.TrtQuantError, match=r"can't take a fixed cache.*at most 1024"):
        build(gpt_neo(), max_length=2048)


@pytest.mark.slow
def test_a_model_that_takes_one_length_for_all_rows_gets_a_growing_cache():
    model = llama4(floor_scale=8)
    with pytest.warns(TrtQuantWarning, match="needs max_batch=1, or a max_length of at most 7"):
        compiled = build(model, max_length=40)
    options = {"return_dict_in_generate": True, "output_logits": True, "min_new_tokens": 8}
    result = compiled.generate([TEXT[0, :3].tolist(), TEXT[0, :30].tolist()], 8, simulate=True, **options)
    assert decibels(model(result.sequences[1:]).logits[0, 29:-1], torch.stack(result.logits, 1)[1]) > 80


@pytest.mark.slow
@pytest.mark.parametrize(
    ("max_batch", "max_length", "is_fixed"), [(2, 8191, True), (2, 8192, False), (1, 9000, True)]
)
def test_it_keeps_the_fixed_cache_where_that_length_has_no_effect(max_batch, max_length, is_fixed):
    model = llama4()
    compiled = build(model, max_batch=max_batch, max_length=max_length)
    assert has_fixed_cache(compiled) is is_fixed
    assert_verified(model, compiled, IDS[:1])


@pytest.mark.slow
def test_a_model_that_counts_padding_as_positions_gets_a_growing_cache():
    model, mask = causal("bart"), (torch.arange(7) >= 3).long()[None]
    with pytest.warns(TrtQuantWarning, match="takes its positions from the cache's length"):
        compiled = build(model, max_batch=1, max_length=15)
    expected = model(IDS[:1], mask).logits
    assert decibels(expected[:, 3:], compiled.simulate(IDS[:1], mask).logits[:, 3:]) > 80


@pytest.mark.slow
@pytest.mark.parametrize("make", [gpt_neo, lambda: llama4(floor_scale=8)], ids=["gpt_neo", "llama4"])
def test_verify_finds_them_if_they_do_get_a_fixed_cache(make, monkeypatch):
    monkeypatch.setattr(compiling, "check_fixed_step", lambda *_, **__: None)
    model = make()
    compiled = build(model)
    assert has_fixed_cache(compiled)
    assert {check.kind for check in trt_quant.verify(model, compiled, IDS).failures} == {"decoding"}


def test_verify_finds_a_mask_that_shows_one_unused_slot(monkeypatch):
    """The exported step has the fault too, so only transformers' own cache can show it."""
    within = fixed_layers.CAUSAL_WITHIN
    monkeypatch.setattr(fixed_layers, "CAUSAL_WITHIN", lambda mask, _: within(mask | is_slot_20(mask), None))

    def is_slot_20(mask):
        return torch.arange(mask.shape[-1]) == 20

    model = causal(num_hidden_layers=1).bfloat16()
    failure, *_ = trt_quant.verify(model, build(model), IDS).failures
    assert (failure.name, failure.problem) == (
        "prefill after 0 tokens",
        "at model.layers.0.self_attn: the agreement is too low",
    )


def test_verify_decodes_rows_of_unequal_lengths_up_to_the_last_slot():
    checks = trt_quant.verify(*pair("llama"), IDS).others
    assert [check.name for check in checks if check.kind == "decoding" and check.passed] == [
        "prefill after 0 tokens",
        "prefill after 1, 27 tokens",
        "decoding after 5, 31 tokens",
    ]


@pytest.mark.slow
def test_a_text_is_completed_alone_if_padding_would_move_its_positions():
    model, texts = causal("bart", init_std=0.3), ["Bees", "Prices rose"]
    with pytest.warns(TrtQuantWarning, match="growing cache"):
        compiled = build(model, max_length=16, tokenizer=tokenizer())
    assert compiled.generate(texts, 3, simulate=True) == [eager_text(model, text, 3) for text in texts]
