"""Shrinks the default config of any transformers architecture, and keeps one layer of each kind."""

import contextlib
import re

import transformers

VOCABULARY = 256
_HIDDEN, _HEADS, _HEAD = 64, 4, 16
_SIZES = {
    r"(\w+_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"hidden_size|d_model|n_embd|emb(ed(ding)?)?_(dim|size)|dim|word_embed_proj_dim|d_embed": _HIDDEN,
    r"(input|output)_embedding_size|lru_width|attention_hidden_size|pooler_hidden_size": _HIDDEN,
    r"(\w+_)?(intermediate_size|ffn_dim|ffn_hidden_size)(_mlp)?|d_ff|dff|n_inner|d_inner|hidden_dim": 128,
    r"(num|decoder|encoder|num_decoder|num_encoder)_attention_heads|n_heads?|num_heads": _HEADS,
    r"num_(global_)?(key_value|kv)_heads": _HEADS // 2,
    r"(global_|v_|swa_|attention_)?head_dim|d_kv|d_head|kv_channels|dim_head|qk_nope_head_dim": _HEAD,
    r"qk_rope_head_dim|rotary_dim": _HEAD // 2,
    r"(kv|q|o)_lora_rank|hidden_size_per_layer_input": 32,
    r"num_(local_)?experts|n_routed_experts|moe_num_experts": 8,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts|n_group": 2,
    r"topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"linear_(key|value)_head_dim|index_head_dim|mamba_d_state|(ssm_)?state_size": _HEAD,
    r"linear_num_(key|value)_heads|index_n_heads": _HEADS,
    r"mamba_(n|num)_heads|n_mamba_heads": 8,
    r"mamba_(d_head|head_?dim)": _HEAD,
    r"mamba_d_ssm": 2 * _HIDDEN,
    r"(mamba_)?n_?groups": 1,
    r"(mamba_)?chunk_size": 8,
    r"max_position_embeddings|n_positions": 128,
}
_DEPTH = re.compile(r"num_(hidden_|decoder_|encoder_)?layers|n_layers?|(de|en)coder_layers")
_TWO_KINDS = {
    "attn_layer_period": 2,
    "attn_layer_offset": 1,
    "expert_layer_period": 2,
    "expert_layer_offset": 1,
}
_SHARED_ATTENTION = {"attention_hidden_size": 2 * _HIDDEN, "attention_head_dim": 2 * _HEAD}
# What an architecture needs besides, because its sizes must agree in a way of its own.
_OWN = {
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8},
        "ffn_config": {"ffn_hidden_size": 128},
    },
    "perceiver": {"d_latents": _HIDDEN, "num_latents": 8, "num_self_attends_per_block": 1},
    "bamba": {"attn_layer_indices": [1]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "jamba": _TWO_KINDS,
    "mamba2": {"num_heads": 8},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"], "local_attn_chunk_length": 16},
    "funnel": {"block_sizes": [1, 1], "block_repeats": None},
    "xmod": {"default_language": "en_XX"},
    "longformer": {"attention_window": 8},
    "bailing_hybrid": {"n_group": 2, "topk_group": 1, "num_experts_per_tok": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2},
    "rwkv": {"num_hidden_layers": 2},
    "zaya": {"num_experts_per_tok": 1},
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 1, "mask_token_id": 2},
    "esmc": {"num_key_value_heads": _HEADS},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": _HEAD,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "zamba": _SHARED_ATTENTION | {"layers_block_type": ["hybrid"] * 2},
    "zamba2": _SHARED_ATTENTION,
    "mobilebert": {"intra_bottleneck_size": 32},
}
# What generating needs besides. Some hybrids would keep only one kind of layer.
_TWO_LAYERS = {"num_hidden_layers": 2}
_FOR_GENERATING = {
    "bamba": _TWO_LAYERS,
    "jamba": _TWO_LAYERS,
    "recurrent_gemma": _TWO_LAYERS,
    "granitemoehybrid": _TWO_LAYERS | {"layer_types": ["linear_attention", "full_attention"]},
    "lfm2": _TWO_LAYERS | {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": _HEAD // 2},
    "xlstm": {"qk_dim_factor": 1.0},
}
_WINDOWS = ("sliding_window", "attention_chunk_size", "attention_window_size", "window_size")


def small_config(model_type, **changes):
    default = transformers.AutoConfig.for_model(model_type)
    return type(default)(**_shrunk(default) | _OWN.get(model_type, {}) | changes)


def generating_config(model_type):
    """Return the small config as a decoder's, with windows that a short prompt exceeds."""
    config = small_config(model_type, **_FOR_GENERATING.get(model_type, {}))
    text = config.get_text_config()
    if hasattr(text, "is_decoder"):
        text.is_decoder = True
    for name in _WINDOWS:
        # Moshi's code applies no window, and compiling warns of one that a text could exceed.
        if getattr(text, name, None) and model_type != "moshi":
            setattr(text, name, 8)
    return config


def _shrunk(config):
    """Return the arguments that differ from the config's own."""
    values = config.to_dict()
    depth = next((value for name, value in values.items() if _DEPTH.fullmatch(name) and value), None)
    for_each_layer = {name: v for name, v in values.items() if isinstance(v, list) and len(v) == depth}
    kept = _layers_to_keep(for_each_layer)
    changes = {name: [value[index] for index in kept] for name, value in for_each_layer.items()}
    for name, value in values.items():
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), None)
        if isinstance(part := vars(config).get(name), transformers.PreTrainedConfig):
            with contextlib.suppress(Exception):  # A part that can't shrink may be small already.
                changes[name] = type(part)(**_shrunk(part))
        elif _DEPTH.fullmatch(name) and type(value) is int:
            changes[name] = len(kept)
        elif name.endswith(("_token_id", "_token_index")) and isinstance(value, int | list):
            changes[name] = value if isinstance(value, int) and value < 3 else 2
        elif size is not None and name in for_each_layer:
            changes[name] = [size] * len(kept)
        elif size is not None and (type(value) is int or (value is None and _is_required(name))):
            changes[name] = size
    if "per_layer_config" in values:
        changes |= {"per_layer_config": {}}
    if "kv_lora_rank" in values:
        changes |= {"num_key_value_heads": _HEADS}
        changes.pop("head_dim", None)
    if "first_k_dense_replace" in values or "num_dense_layers" in values:
        changes |= {
            name: max(len(kept), 2) for name in changes if _DEPTH.fullmatch(name) and not for_each_layer
        }
    return {name: value for name, value in changes.items() if not _is_computed(config, name)}


def _layers_to_keep(for_each_layer):
    """Return the first layer of each kind, going by the lists of names that have an entry for each layer."""
    kinds = list(zip(*(v for v in for_each_layer.values() if isinstance(v[0], str)), strict=True))
    return sorted({kinds.index(kind) for kind in kinds}) or [0]


def _is_required(name):
    return bool(re.fullmatch(r"num_key_value_heads|head_dim|num_experts(_per_tok)?|n_routed_experts", name))


def _is_computed(config, name):
    return isinstance(getattr(type(config), name, None), property)
