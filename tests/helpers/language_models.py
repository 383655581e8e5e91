"""Tiny causal models with a tokenizer, each compiled once."""

import functools

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import trt_quant
from tests.helpers.pretrained import SENTENCES

VOCABULARY, MAX_BATCH, MAX_LENGTH = 320, 4, 32
IDS = torch.randint(1, VOCABULARY, (3, 7), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(7) >= torch.tensor([[0], [3], [6]])).long()

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": MAX_LENGTH,
    # With smaller weights a model only repeats its last token, whatever is in the cache.
    "initializer_range": 0.2,
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0),
}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
_OWN_SIZES = {
    "llama": {**_GROUPED, "tie_word_embeddings": True},
    "mistral": {**_GROUPED, "sliding_window": 4},
    "gemma3_text": {**_GROUPED, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
    "gpt_oss": {**_GROUPED, "num_local_experts": 2, "num_experts_per_tok": 1},
    "llama4_text": {
        **_GROUPED,
        "intermediate_size_mlp": 64,
        "num_local_experts": 2,
        "no_rope_layers": [0, 1],
    },
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 64},
    "bart": {"decoder_layers": 1, "decoder_attention_heads": 4, "decoder_ffn_dim": 64},
}


def causal(architecture="llama", **changes):
    torch.manual_seed(0)
    sizes = _SIZES | _OWN_SIZES.get(architecture, {}) | changes
    config = transformers.AutoConfig.for_model(architecture, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)


@functools.cache
def tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<end>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(SENTENCES, trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<end>",
        chat_template="Q:{{ messages[0].content }}{% if add_generation_prompt %} A:{% endif %}",
    )


def with_int8_weights(model):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(model, Int8WeightOnlyConfig(set_inductor_config=False))
    return model


def build(model, quantize=None, **options):
    target = None if torch.cuda.is_available() else "sm120"
    options = {"max_batch": MAX_BATCH, "target": target} | options
    return trt_quant.compile_language_model(model, quantize, **options)


@functools.cache
def pair(architecture, growing_cache=False):
    """An eager weight-only model, and its compiled form."""
    if architecture == "gpt2":
        model = trt_quant.autoquant(causal("gpt2"), [IDS], min_sqnr_db=5, target="sm80")
    else:
        model = with_int8_weights(causal(architecture))
    return model, build(model, tokenizer=tokenizer(), growing_cache=growing_cache)


def eager_text(model, prompt, count, **options):
    ids = tokenizer()(prompt, return_tensors="pt").input_ids
    result = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **options)
    return tokenizer().decode(result[0, ids.shape[1] :], skip_special_tokens=True)


def assert_generates_alone(model, compiled, prompts, count, simulate=True):
    """Each row of one batch must have the tokens and the logits that transformers gives its prompt alone."""
    options = {"max_new_tokens": count, "output_logits": True, "return_dict_in_generate": True}
    found = compiled.generate(prompts, simulate=simulate, **options)
    for row, prompt in enumerate(prompts):
        ids = torch.tensor([prompt])
        expected = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        logits = torch.stack(found.logits)[:, row].cpu(), torch.cat(expected.logits)
        # A GPU multiplies FP32 matrices in TF32, which has 10 bits.
        limit = 1e-4 if simulate else 5e-2
        torch.testing.assert_close(*logits, rtol=limit, atol=limit)
        assert torch.equal(found.sequences[row, -count:].cpu(), expected.sequences[0, -count:])


_DECODERS = {
    "t5": {
        "d_model": 64,
        "d_kv": 16,
        "d_ff": 128,
        "num_layers": 2,
        "num_heads": 4,
        "initializer_factor": 2.0,
    },
    "bart": {
        "d_model": 64,
        "encoder_layers": 1,
        "decoder_layers": 1,
        "encoder_attention_heads": 4,
        "decoder_attention_heads": 4,
        "encoder_ffn_dim": 64,
        "decoder_ffn_dim": 64,
        "init_std": 0.3,
        "max_position_embeddings": MAX_LENGTH,
    },
}


def encoder_decoder(architecture):
    torch.manual_seed(0)
    tokens = {"decoder_start_token_id": 0, "pad_token_id": 0, "eos_token_id": 1, "vocab_size": VOCABULARY}
    config = transformers.AutoConfig.for_model(architecture, **_DECODERS[architecture], **tokens)
    return transformers.AutoModelForSeq2SeqLM.from_config(config).eval().requires_grad_(False)
