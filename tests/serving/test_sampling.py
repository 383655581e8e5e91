"""The servers' sampler, against transformers' processors."""

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers import generation

from tests.helpers.fake_gpu import fake_gpu
from tests.helpers.language_models import IDS, causal
from trt_quant.serving.grammars import Grammars, json_rule
from trt_quant.serving.sampling import Sampler, Sampling, sample, warp

CUTS = st.fixed_dictionaries(
    {
        "temperature": st.sampled_from([0.01, 0.7, 1.0, 2.0]),
        "top_k": st.sampled_from([-1, 0, 1, 5, 50, 10**6]),
        "top_p": st.sampled_from([1e-6, 0.5, 0.9, 1.0]),
        "min_p": st.sampled_from([0.0, 0.05, 1.0]),
    }
)


def logits_for(rows, width=999, seed=0):
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(seed)) * 3


@given(st.lists(CUTS, min_size=1, max_size=5), st.integers(0, 99))
def test_each_row_is_cut_as_transformers_cuts_it_alone(rows, seed):
    logits = logits_for(len(rows), seed=seed)
    found = warp(logits, [Sampler(Sampling(**one), {}, [0]) for one in rows])
    for one, scores, own in zip(rows, logits[:, None], found, strict=True):
        steps = [generation.TemperatureLogitsWarper(one["temperature"])]
        steps += [generation.TopKLogitsWarper(one["top_k"])] if one["top_k"] > 0 else []
        steps += [generation.TopPLogitsWarper(one["top_p"])] if one["top_p"] < 1 else []
        steps += [generation.MinPLogitsWarper(one["min_p"])]
        torch.testing.assert_close(own, generation.LogitsProcessorList(steps)(None, scores)[0])


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"top_p": 0.8, "temperature": 0.6},
        {"top_k": 0, "typical_p": 0.5, "eta_cutoff": 0.01},
        {"top_h": 0.5},
    ],
)
def test_the_defaults_are_those_of_generate(config):
    model, config = causal(num_hidden_layers=1), config | {"do_sample": True}
    results = {"output_scores": True, "output_logits": True, "return_dict_in_generate": True}
    wanted = model.generate(IDS[:1], max_new_tokens=1, **config, **results)
    torch.testing.assert_close(warp(wanted.logits[0], [Sampler(Sampling(), config, [0])]), wanted.scores[0])


def test_tokens_are_drawn_by_their_probabilities():
    shares = torch.tensor([0.0, 0.5, 0.0, 0.2, 0.3, 0.0])
    samplers = [Sampler(Sampling(temperature=1.0, seed=seed), {}, [0]) for seed in range(-1000, 1000)]
    counts = torch.tensor(sample(shares.log().expand(2000, -1), samplers)).bincount(minlength=6)
    # Four standard deviations.
    assert ((counts - 2000 * shares).abs() <= 4 * (2000 * shares * (1 - shares)).sqrt()).all()


def test_penalties_and_biases_are_each_rows_own():
    asked = [
        Sampling(frequency_penalty=0.6, presence_penalty=0.5),
        Sampling(repetition_penalty=2.0),
        Sampling(logit_bias={3: 1.5, 0: -100}),
        Sampling(),
    ]
    samplers = [Sampler(one, {}, [0] * (row + 1)) for row, one in enumerate(asked)]
    steps = [sample(torch.tensor([[4.0, 3.0, 2.5, 1.6]] * 4), samplers) for _ in range(4)]
    # Token 0 has 4, 2.9 and 2.3 in the first row, and 2 in the second, where the prompt counts.
    assert [*zip(*steps, strict=True)] == [(0, 1, 0, 2), (1, 2, 0, 0), (3, 3, 3, 3), (0, 0, 0, 0)]


def test_all_rows_come_back_from_the_gpu_in_one_transfer():
    settings = {"top_p": 0.9, "repetition_penalty": 1.1, "frequency_penalty": 0.5, "logit_bias": {1: 2}}
    asked = [Sampling(temperature=row / 32, top_k=row, seed=row, **settings) for row in range(64)]
    alone = [
        sample(row[None], [Sampler(one, {}, [0])])[0] for row, one in zip(logits_for(64), asked, strict=True)
    ]
    logits = logits_for(64)
    with fake_gpu() as gpu:
        logits = logits.cuda()
        assert sample(logits, [Sampler(one, {}, [0], device=logits.device) for one in asked]) == alone
        assert gpu.counts["syncs"] == 1


def test_the_checkpoints_rules_pick_the_tokens_that_transformers_picks():
    model, prompt = causal(num_hidden_layers=1), IDS[:1, :1]

    def generated(**config):
        mask = torch.ones_like(prompt)
        return model.generate(prompt, attention_mask=mask, max_new_tokens=4, **config)[0, 1:].tolist()

    plain = generated()
    for config in (
        {"forced_bos_token_id": 0, "eos_token_id": 1},
        {"suppress_tokens": plain[1:2]},
        {"begin_suppress_tokens": plain[:1]},
        {"bad_words_ids": [plain[1:3]]},
        {"repetition_penalty": 0.3, "sequence_bias": [[prompt[0].tolist(), 2.0]]},
        {"min_new_tokens": 4, "eos_token_id": plain[1]},
        {"sequence_bias": [[[7], 99.0]], "no_repeat_ngram_size": 2},
        {"suppress_tokens": plain[:1], "do_sample": True, "temperature": 9.0, "min_p": 1.0},
    ):
        sampler, tokens = Sampler(Sampling(), config, prompt[0].tolist()), []
        for _ in range(4):
            logits = model(torch.tensor([prompt[0].tolist() + tokens])).logits[0, -1]
            tokens.append(sample(logits[None], [sampler])[0])
        assert tokens == generated(**config) != plain, config


def test_a_grammar_with_no_end_token_takes_no_text_for_one():
    plain = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE({"!": 0, "1": 1}, [])))
    plain.backend_tokenizer.decoder = decoders.ByteLevel()
    own = Grammars(plain, 2, []).constraint([f"start: {json_rule({'type': 'integer'})}"], "a field")
    assert own.matcher.consume_token(1)
    assert sample(
        torch.tensor([[9.0, 0.0, 0.0, *[9.0] * 99]]), [Sampler(Sampling(), {}, [0], constraint=own)]
    ) == [1]
