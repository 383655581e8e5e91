"""Chunked prefill and the reuse of prefixes, at the real size of a chunk, against transformers' logits."""

import functools
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers.chat_model import LENGTH, chat_pair
from tests.helpers.language_models import build, causal, tokenizer
from tests.helpers.serving import scheduling
from trt_quant.generation.kv_cache import FixedCache
from trt_quant.serving.prefixes import Prefixes

CHUNK = 256
TEXT = torch.randint(4, 320, (4, 900), generator=torch.Generator().manual_seed(0)).tolist()
LONG = {"max_position_embeddings": LENGTH, "num_key_value_heads": 2}
FACTORS = {"short_factor": [1.0] * 8, "long_factor": [3.0] * 8, "original_max_position_embeddings": 512}
KINDS = {
    "ring": ("gemma3_text", {"sliding_window": 128}),
    "states": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    "longrope": (
        "phi3",
        {"original_max_position_embeddings": 512, "rope_parameters": {"rope_type": "longrope", **FACTORS}},
    ),
}


@functools.cache
def pair_of(kind):
    if kind == "plain":
        return chat_pair()
    model = causal(KINDS[kind][0], **LONG, **KINDS[kind][1])
    return model, build(model, tokenizer=tokenizer(), max_length=LENGTH)


@pytest.fixture
def steps(monkeypatch):
    """The number of tokens that each row got from each call of the engine."""
    steps, launcher = [], FixedCache._launcher

    def counting(cache, arguments, wanted):
        launch = launcher(cache, arguments, wanted)
        return lambda: steps.append(arguments["input_ids"].shape[1]) or launch()

    monkeypatch.setattr(FixedCache, "_launcher", counting)
    return steps


def checked(model, run, *prompts, max_tokens=3):
    """Return the jobs, each of whose tokens must have the probability that it has with no cache."""
    results = run(*prompts, max_tokens=max_tokens, logprobs=0, ignore_eos=True)
    for job, pieces in results:
        ids = torch.tensor([job.prompt.encoded.ids + job.tokens[:-1]])
        wanted = (
            model(ids, use_cache=False, logits_to_keep=len(job.tokens)).logits[0].log_softmax(-1).amax(-1)
        )
        limit = 5e-2 if torch.cuda.is_available() else 1e-4
        assert [piece.score.logprob for piece in pieces] == pytest.approx(wanted.tolist(), abs=limit)
    return [job for job, _ in results]


ALL_KINDS = pytest.mark.parametrize("kind", ["plain", *KINDS])


@pytest.mark.slow_except("plain")
@ALL_KINDS
def test_a_stream_waits_one_chunk_for_a_long_prompt(kind, steps):
    model, compiled = pair_of(kind)
    with scheduling(compiled) as run:
        checked(model, run, (TEXT[0][:5], {"max_tokens": 12}), TEXT[1], TEXT[2][: CHUNK + 1])
    waits = [
        len(list(run)) for is_chunk, run in itertools.groupby(steps, lambda count: count > 1) if is_chunk
    ]
    assert (max(waits), max(steps)) == (1, CHUNK)


@pytest.mark.slow_except("plain")
@ALL_KINDS
def test_chats_that_take_turns_each_prefill_only_what_is_new(kind, steps):
    model, compiled = pair_of(kind)
    chats = [TEXT[0][:600], TEXT[1][:520]]
    with scheduling(compiled, rows=2) as run:
        for turn in range(3):
            for chat in chats:
                steps.clear()
                (job,) = checked(model, run, list(chat))
                # The last token of the answer was never read. A hybrid goes back to the start of a chunk.
                new = len(chat) - 2 * CHUNK if kind == "states" else 1 + 20
                assert sum(steps) - 2 == len(chat) - job.reused == (new if turn else len(chat))
                chat += job.tokens + TEXT[2][turn : turn + 20]


@pytest.mark.slow_except("plain")
@ALL_KINDS
def test_a_system_prompt_is_copied_from_a_running_row(kind):
    model, compiled = pair_of(kind)
    with scheduling(compiled) as run:
        jobs = checked(model, run, *(TEXT[0][:600] + own[:9] for own in TEXT[1:]), max_tokens=6)
    assert [job.reused for job in jobs] == [0, *[2 * CHUNK if kind == "states" else 600] * 2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "reused"), [("ring", [0, 0, 0]), ("states", [0, 0, CHUNK]), ("longrope", [0, 300, 300])]
)
def test_a_cache_that_cannot_go_back_so_far_prefills_again(kind, reused):
    model, compiled = pair_of(kind)
    with scheduling(compiled, rows=1) as run:
        jobs = [checked(model, run, TEXT[0][:300] + own[:500])[0] for own in TEXT[1:]]
        assert [job.reused for job in jobs] == reused
        # Below the switch, the same tokens have other keys.
        assert checked(model, run, TEXT[0][:310])[0].reused == (CHUNK if kind == "states" else 0)


@settings(max_examples=200)
@given(
    st.lists(
        st.tuples(st.lists(st.integers(0, 1), min_size=1, max_size=9), st.sets(st.integers(0, 3), min_size=1))
    )
)
def test_a_row_always_holds_what_it_is_thought_to(requests):
    prefixes, cache = Prefixes(4, 4, None, False), [[] for _ in range(4)]
    for prompt, free in requests:
        longest = max(count for row in cache for count in range(len(prompt)) if row[:count] == prompt[:count])
        sources, targets, extent, _ = prefixes.place(prompt, False, sorted(free))
        assert set(targets) <= free
        for target, tokens in zip(targets, [cache[source][:extent] for source in sources], strict=True):
            cache[target] = tokens
        held = prefixes.held[min(free)]
        assert len(held.tokens) == longest
        cache[min(free)] = cache[min(free)][:longest] + prompt[longest:]
        held.read(prompt[longest:])
        prefixes.release(min(free))
        assert [one.tokens for one in prefixes.held] == cache
