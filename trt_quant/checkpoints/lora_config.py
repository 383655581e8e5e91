"""Which of PEFT's settings leave an adapter a plain LoRA: ``base(x) + scale * up(down(x))``.

PEFT gains variants with each release, so the known settings are listed, and any other must be off.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

_PLAIN_SETTINGS = {
    # The scale, and which layers are adapted.
    *("r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora", "fan_in_fan_out"),
    *("target_modules", "exclude_modules", "target_parameters", "layers_to_transform", "layers_pattern"),
    *("ensure_weight_tying", "target_modules_to_tie", "modules_to_tie"),
    # Where it came from.
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"),
    *("_commit_hash", "_name_or_path", "transformers_version", "unsloth_fixed", "swift_type"),
    # These matter only in training.
    *("lora_dropout", "megatron_config", "megatron_core", "runtime_config", "merge_weights"),
    *("velora_config", "monteclora_config", "lora_dtype", "lorap_lr_ratio", "lorap_emb_lr"),
    # Options of what another setting turns on. PEFT keeps them when it converts an adapter to a plain one.
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config", "qalora_group_size"),
    # If these apply to the model at all, the adapter has further tensors, and those are refused.
    *("bias", "modules_to_save", "trainable_token_indices"),
}
# Other initializations, such as PiSSA, take the adapter's first value out of the base model's weights.
_PLAIN_STARTS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
# Variants that change nothing while their adapter is inactive.
_OWN_BRANCH = {"use_dora", "lora_bias", "use_qalora", "alora_invocation_tokens", "arrow_config", "use_bdlora"}

TRAINING_STATE = (".lora_velora_embed", ".lora_monteclora_sampler")


def unplain_settings(values: Mapping[str, Any], *, is_active: bool = True) -> Iterator[tuple[str, str]]:
    """Yield each setting that is not known to be plain, with the rest of a sentence about it."""
    kind = values.get("peft_type") or "LORA"
    if (kind := str(getattr(kind, "value", kind))).upper() != "LORA":
        if is_active:
            yield "peft_type", f"is {kind!r}, and only LoRA can be swapped"
        return
    for key, value in values.items():
        if key == "init_lora_weights":
            if str(value).lower() not in _PLAIN_STARTS:
                yield key, f"is {value!r}, which may change the base model too, so it can't be swapped"
        elif value and key not in {"peft_type", *_PLAIN_SETTINGS, *(() if is_active else _OWN_BRANCH)}:
            yield key, "is set, and only plain LoRA can be swapped"
