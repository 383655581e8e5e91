"""Each key of a generation config is applied or named, and no token comes from logits that are not finite."""

import warnings

import pytest
import torch
import transformers

from tests.helpers.language_models import IDS, build, causal, eager_text, encoder_decoder, pair, tokenizer
from tests.helpers.serving import configured, scheduling
from trt_quant import TrtQuantError, TrtQuantWarning
from trt_quant.serving.sampling import Sampler, Sampling, sample

OVERFLOWS = 70
SOURCE_RULES = [{"encoder_no_repeat_ngram_size": 1}, {"encoder_repetition_penalty": 0.1}]


def served(compiled, *prompts):
    """Return the jobs and how each finished, after running them together."""
    with scheduling(compiled) as run:
        jobs, pieces = zip(*run(*prompts, max_tokens=4), strict=True) if prompts else ((), ())
    return jobs, [own[-1].finish for own in pieces]


@pytest.mark.parametrize(
    "config", [{"guidance_scale": 2.0}, {"penalty_alpha": 0.6}, {"a_future_key": 0}, {"max_length": 9}]
)
def test_a_key_that_is_not_applied_is_named(config):
    compiled, (name,) = configured(pair("llama")[1], **config), config
    with pytest.warns(TrtQuantWarning, match=rf"generate\(\) does not apply {name} of"):
        compiled.generate([[1] * 31], simulate=True)
    with pytest.warns(TrtQuantWarning, match=f"the server does not apply {name} of"):
        served(compiled)


def test_the_server_names_what_only_generate_applies():
    with pytest.warns(TrtQuantWarning, match="does not apply num_beams, stop_strings of"):
        served(configured(pair("llama")[1], num_beams=2, stop_strings=["a"], top_h=0.5))


def test_defaults_and_overridden_keys_are_not_named():
    idle = {"num_beam_groups": 1, "token_healing": False, "cache_implementation": "hybrid", "max_length": 9}
    with warnings.catch_warnings(action="error", category=TrtQuantWarning):
        configured(pair("llama")[1], **idle).generate(IDS[:1], 1, simulate=True)


@pytest.mark.slow
def test_rules_about_the_source_apply_to_an_encoders_tokens():
    model = encoder_decoder("bart")
    model.generation_config.forced_eos_token_id = None
    compiled = build(model, tokenizer=tokenizer())
    plain = model.generate(IDS[:1], max_new_tokens=4)
    source = torch.cat([IDS[:1], plain[:, 1:2]], 1)
    results = [model.generate(source, max_new_tokens=4).tolist()]
    for rule in SOURCE_RULES:
        results.append(model.generate(source, max_new_tokens=4, **rule).tolist())
        assert configured(compiled, **rule).generate(source, 4, simulate=True).tolist() == results[-1]
        assert served(configured(compiled, **rule), source[0].tolist())[0][0].tokens == results[-1][0][1:]
    assert results[0] not in results[1:]


@pytest.fixture(scope="module")
def overflowing():
    model = causal(num_hidden_layers=1, tie_word_embeddings=False)
    model.model.embed_tokens.weight[OVERFLOWS] = torch.inf
    return model, build(model, tokenizer=tokenizer())


@pytest.mark.parametrize(
    "options",
    [{}, {"do_sample": True}, {"eta_cutoff": 0.1}, {"num_beams": 2}, {"num_beams": 2, "top_p": 0.9}],
)
def test_logits_that_are_not_finite_are_an_error(overflowing, options):
    with pytest.raises(TrtQuantError, match=r"logits are not finite.*bfloat16"):
        overflowing[1].generate([[5, 6], [5, OVERFLOWS]], 3, simulate=True, **options)


def test_a_streamer_gets_no_token_from_them(overflowing):
    streamer = transformers.TextIteratorStreamer(tokenizer(), skip_prompt=True)
    with pytest.raises(TrtQuantError, match="not finite"):
        overflowing[1].generate([[5, OVERFLOWS]], 3, simulate=True, streamer=streamer)
    assert streamer.text_queue.empty()


def test_options_that_leave_nothing_to_sample_are_an_error(overflowing):
    with pytest.raises(TrtQuantError, match="no token with a finite score"):
        overflowing[1].generate([[5, 6]], 3, simulate=True, temperature=1e-45)
    (error,) = sample(
        torch.ones(1, 2), [Sampler(Sampling(temperature=1.0), {"suppress_tokens": [0, 1]}, [0])]
    )
    assert "no token with a finite score" in str(error)


def test_they_fail_only_their_own_request(overflowing, caplog):
    model, compiled = overflowing
    jobs, ends = served(compiled, [5, OVERFLOWS], tokenizer()("Bees").input_ids)
    assert (ends, "logits are not finite" in caplog.text) == (["error", "length"], True)
    assert tokenizer().decode(jobs[1].tokens) == eager_text(model, "Bees", 4)


def test_they_leave_nothing_in_the_cache_for_a_later_request(overflowing):
    model, compiled = overflowing
    with scheduling(compiled) as run:
        assert run([5, 6, OVERFLOWS, 7], max_tokens=2)[0][1][-1].finish == "error"
        ((job, _),) = run([5, 6], max_tokens=1)
    assert job.tokens == model.generate(torch.tensor([[5, 6]]), max_new_tokens=1)[0, 2:].tolist()
