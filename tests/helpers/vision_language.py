"""Tiny models that take images, each with its own kind of processor."""

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer

from tests.helpers.language_models import tokenizer

MAX_LENGTH = 512

_TEXT = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 2048,
    "initializer_range": 0.2,
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0),
}
_VISION = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
    "initializer_range": 0.2,
}
_SQUARE = {"height": 32, "width": 32}
_GRIDS = [[32, 64], [64, 32], [64, 64]]


def picture(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def _words(*others, **named):
    backend = Tokenizer.from_str(tokenizer().backend_tokenizer.to_str())
    ends = dict.fromkeys(("eos_token", "pad_token"), "<end>")
    words = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, padding_side="left", bos_token="<s>", extra_special_tokens=named, **ends
    )
    words.add_tokens(list(others), special_tokens=True)
    return words


def _template(image):
    return (
        "{% for message in messages %}{{ message.role }}: "
        "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
        f"{{% if part.type == 'image' %}}{image}{{% else %}}{{{{ part.text }}}}{{% endif %}}"
        "{% endfor %}{% endif %};{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )


def _llava(kind):
    words = _words(image_token="<image>", video_token="<video>")
    shared = {"tokenizer": words, "chat_template": _template("<image>")}
    clip = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    sizes = {"size": {"shortest_edge": 32}, "crop_size": 32}
    config = {"text_config": {"model_type": "llama"}, "vision_config": {**_VISION}}
    if kind == "llava":
        return transformers.LlavaProcessor(transformers.CLIPImageProcessor(**sizes), **shared, **clip), config
    config["image_grid_pinpoints"] = _GRIDS
    if kind == "llava_next":
        images = transformers.LlavaNextImageProcessor(**sizes, image_grid_pinpoints=_GRIDS)
        return transformers.LlavaNextProcessor(images, **shared, **clip), config
    images = transformers.LlavaOnevisionImageProcessor(size=_SQUARE, image_grid_pinpoints=_GRIDS)
    videos = transformers.LlavaOnevisionVideoProcessor()
    processor = transformers.LlavaOnevisionProcessor(
        images, video_processor=videos, num_image_tokens=16, **shared
    )
    return processor, config


def _idefics3(_):
    images = transformers.Idefics3ImageProcessor(
        size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
    )
    processor = transformers.Idefics3Processor(
        images, _words(), image_seq_len=4, chat_template=_template("<image>")
    )
    return processor, {"text_config": {"model_type": "llama"}, "vision_config": _VISION, "pad_token_id": 0}


def _qwen(kind):
    start, end = "<|vision_start|>", "<|vision_end|>"
    words = _words(start, end, image_token="<|image_pad|>", video_token="<|video_pad|>")
    images = transformers.Qwen2VLImageProcessor(patch_size=4, min_pixels=64, max_pixels=64 * 80)
    name = {"qwen2_vl": "Qwen2VL", "qwen2_5_vl": "Qwen2_5_VL"}.get(kind, "Qwen3VL")
    videos = getattr(transformers, "Qwen3VLVideoProcessor" if name == "Qwen3VL" else "Qwen2VLVideoProcessor")
    processor = getattr(transformers, f"{name}Processor")(
        images, words, videos(), chat_template=_template(f"{start}<|image_pad|>{end}")
    )
    vision = {"depth": 2, "num_heads": 2, "patch_size": 4, "hidden_size": 32, "initializer_range": 0.2}
    wide = {"intermediate_size": 64, "out_hidden_size": 32}
    vision |= {
        "qwen2_vl": {"embed_dim": 32},
        "qwen2_5_vl": {**wide, "window_size": 16, "fullatt_block_indexes": [1]},
        "qwen3_vl": {**wide, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
        "qwen3_5": {**wide, "num_position_embeddings": 16},
    }[kind]
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    text = {"rope_parameters": rope}
    if kind == "qwen3_5":
        rope["partial_rotary_factor"] = 1.0
        text["layer_types"] = ["linear_attention", "full_attention"]
        text |= {f"linear_{side}_head_dim": 16 for side in ("key", "value")}
        text |= {f"linear_num_{side}_heads": 2 for side in ("key", "value")}
    tokens = {"vision_start_token_id": start, "vision_end_token_id": end, "video_token_id": "<|video_pad|>"}
    ids = {name: words.convert_tokens_to_ids(token) for name, token in tokens.items()}
    return processor, {"text_config": text, "vision_config": vision, **ids}


def _gemma3(_):
    words = _words(boi_token="<boi>", eoi_token="<eoi>", image_token="<soft>")
    images = transformers.Gemma3ImageProcessor(size=_SQUARE)
    processor = transformers.Gemma3Processor(images, words, _template("<boi>"), image_seq_length=16)
    text = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
    config = {
        "text_config": text,
        "vision_config": {**_VISION, "vision_use_head": False},
        "mm_tokens_per_image": 16,
    }
    return processor, config | {"image_token_id": words.image_token_id, "tie_word_embeddings": False}


def _paligemma(_):
    images = transformers.SiglipImageProcessor(size=_SQUARE)
    images.image_seq_length = 16
    processor = transformers.PaliGemmaProcessor(images, _words(), chat_template=_template("<image>"))
    vision = {**_VISION, "model_type": "siglip_vision_model", "vision_use_head": False}
    config = {"text_config": {"model_type": "gemma"}, "vision_config": vision, "projection_dim": 32}
    return processor, config | {"hidden_size": 32, "tie_word_embeddings": False}


def _internvl(_):
    words = _words(
        start_image_token="<img>",
        end_image_token="</img>",
        context_image_token="<ctx>",
        video_token="<video>",
    )
    images = transformers.GotOcr2ImageProcessor(size=_SQUARE, max_patches=4)
    videos = transformers.InternVLVideoProcessor()
    processor = transformers.InternVLProcessor(images, words, videos, 4, chat_template=_template("<ctx>"))
    return processor, {"text_config": {"model_type": "qwen2"}, "vision_config": _VISION}


def _mistral3(_):
    images = transformers.PixtralImageProcessor(size={"longest_edge": 96}, patch_size=8)
    processor = transformers.PixtralProcessor(
        images, _words("[IMG]", "[IMG_BREAK]", "[IMG_END]"), 8, 2, chat_template=_template("[IMG]")
    )
    vision = {**_VISION, "image_size": 96, "head_dim": 16}
    return processor, {"text_config": {"sliding_window": None}, "vision_config": vision}


def _lfm2_vl(_):
    tiles = [f"<|img_row_{row}_col_{column}|>" for row in range(1, 5) for column in range(1, 5)]
    names = {"image_start_token": "<start>", "image_end_token": "<stop>", "image_thumbnail_token": "<small>"}
    images = transformers.Lfm2VlImageProcessor(
        tile_size=32, encoder_patch_size=8, min_image_tokens=2, max_image_tokens=8, max_tiles=4
    )
    processor = transformers.Lfm2VlProcessor(
        images, _words(*tiles, image_token="<image>", **names), chat_template=_template("<image>")
    )
    vision = {**_VISION, "num_patches": 16, "vision_use_head": False}
    text = {"layer_types": ["conv", "full_attention"]}
    config = {"text_config": text, "vision_config": vision, "projector_hidden_size": 32}
    return processor, config | {"tie_word_embeddings": False}


def _aya_vision(_):
    words = _words("<image>", "<|START_OF_IMG|>", "<|END_OF_IMG|>", "<|IMG_PATCH|>", "<|IMG_LINE_BREAK|>")
    images = transformers.GotOcr2ImageProcessor(size=_SQUARE, max_patches=4)
    processor = transformers.AyaVisionProcessor(images, words, 16, 32, chat_template=_template("<image>"))
    config = {"text_config": {}, "vision_config": _VISION, "alignment_intermediate_size": 64}
    patch = words.convert_tokens_to_ids("<|IMG_PATCH|>")
    return processor, config | {"image_token_id": patch, "tie_word_embeddings": False}


def _gemma4(_):
    names = ("boi", "eoi", "boa", "eoa", "audio")
    words = _words(image_token="<soft>", **{f"{name}_token": f"<{name}>" for name in names})
    images = transformers.Gemma4ImageProcessor(patch_size=4, max_soft_tokens=70, pooling_kernel_size=2)
    others = transformers.Gemma4AudioFeatureExtractor(), transformers.Gemma4VideoProcessor()
    processor = transformers.Gemma4Processor(others[0], images, words, others[1], _template("<soft>"))
    text = {
        "sliding_window": 8,
        "layer_types": ["sliding_attention", "full_attention"],
        "global_head_dim": 16,
    }
    text |= {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": len(words)}
    vision = {**_VISION, "patch_size": 4, "pooling_kernel_size": 2, "num_key_value_heads": 2, "head_dim": 16}
    config = {"text_config": text | {"use_bidirectional_attention": "vision"}, "tie_word_embeddings": False}
    return processor, config | {"vision_config": vision | {"position_embedding_size": 128}}


def _glm4v(_):
    start, end = "<|begin_of_image|>", "<|end_of_image|>"
    words = _words(start, end, "<|image|>", "<|video|>", "<|begin_of_video|>", "<|end_of_video|>")
    images = transformers.Glm4vImageProcessor(patch_size=4, size={"shortest_edge": 128, "longest_edge": 8192})
    videos = transformers.Glm4vVideoProcessor()
    processor = transformers.Glm4vProcessor(images, words, videos, _template(f"{start}<|image|>{end}"))
    vision = {**_VISION, "depth": 2, "num_heads": 2, "patch_size": 4, "out_hidden_size": 32}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    return processor, {"text_config": {"rope_parameters": rope}, "vision_config": vision}


_MAKERS = {
    **dict.fromkeys(("llava", "llava_next", "llava_onevision"), _llava),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5"), _qwen),
    "idefics3": _idefics3,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "glm4v": _glm4v,
    "paligemma": _paligemma,
    "internvl": _internvl,
    "mistral3": _mistral3,
    "lfm2_vl": _lfm2_vl,
    "aya_vision": _aya_vision,
}
ARCHITECTURES = tuple(_MAKERS)


def vision_language(architecture):
    """Return a model with random weights, and its processor."""
    processor, own = _MAKERS[architecture](architecture)
    words = processor.tokenizer
    own.setdefault("image_token_id", words.convert_tokens_to_ids(str(processor.image_token)))
    own["text_config"] = {**_TEXT, "vocab_size": len(words), **own["text_config"]}
    own["vision_config"] = dict(own["vision_config"])
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, **own)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        # Gemma 3 starts this at zero, so that every image would look the same.
        if name.endswith("mm_input_projection_weight"):
            weight.normal_()
    return model, processor


def conversation(*parts):
    """One message of the user, with these texts and images."""
    content = [
        {"type": "text", "text": one} if isinstance(one, str) else {"type": "image", "image": one}
        for one in parts
    ]
    return [{"role": "user", "content": content}]


def inputs_for(processor, conversations):
    return processor.apply_chat_template(
        conversations,
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs={"padding": True},
    )
