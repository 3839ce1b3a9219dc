"""Gemma 3 and Gemma 4. An image has more tokens than a window."""

import transformers

import tiny

TYPES = ["sliding_attention", "full_attention"] * 2
TEXT = {"layer_types": TYPES, "sliding_window": 6, "head_dim": 12, "attention_bias": True}
LOCAL = {"sliding_attention": {"rope_type": "default", "rope_theta": 40.0}}
GEMMA3 = TEXT | {
    "query_pre_attn_scalar": 200,  # its norms' weights are near 2
    "rope_parameters": LOCAL
    | {"full_attention": {"rope_type": "linear", "rope_theta": 300.0, "factor": 3.0}},
}
PROPORTIONAL = {"rope_type": "proportional", "rope_theta": 300.0, "partial_rotary_factor": 0.5}
GEMMA4 = TEXT | {
    "head_dim": 4,
    "global_head_dim": 8,
    "rope_parameters": LOCAL | {"full_attention": PROPORTIONAL},
    "final_logit_softcapping": 3.0,
    "hidden_size_per_layer_input": 0,
}
LARGE = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 11}
SHARING = {
    "num_hidden_layers": 7,
    "layer_types": [*TYPES, "sliding_attention", *TYPES[:2]],
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
}
SMALL = GEMMA4 | SHARING | {"hidden_size_per_layer_input": 6, "vocab_size_per_layer_input": 269}
MARKS = {
    "boi_token_id": 3,
    "eoi_token_id": 4,
    "image_token_id": 5,
    "video_token_id": 6,
    "audio_token_id": 266,
}
TOWER = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 4,
}
GEMMA4_TOWER = TOWER | {
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pooling_kernel_size": 2,
    "position_embedding_size": 80,
}
AUDIO = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "subsampling_conv_channels": [4, 4],
    "output_proj_dims": 8,
}

DENSE = {
    "gemma3": ("Gemma3ForCausalLM", GEMMA3 | {"final_logit_softcapping": 3.0}),
    "gemma4-shared-keys": ("Gemma4ForCausalLM", LARGE | SHARING | {"tie_word_embeddings": False}),
}
VISION = {
    "gemma3-vision": (
        "Gemma3ForConditionalGeneration",
        {
            "boi_token_index": 3,
            "eoi_token_index": 4,
            "image_token_index": 5,
            "mm_tokens_per_image": 9,
            "text_config": GEMMA3,
            "vision_config": TOWER | {"image_size": 24, "vision_use_head": False},
        },
    ),
    "gemma4-moe": (
        "Gemma4ForConditionalGeneration",
        MARKS
        | {
            "text_config": LARGE | EXPERTS | {"use_bidirectional_attention": "vision"},
            "vision_config": GEMMA4_TOWER | {"standardize": True},
        },
    ),
    "gemma4-small": (
        "Gemma4ForConditionalGeneration",
        MARKS
        | {
            "text_config": SMALL | {"num_key_value_heads": 1},
            "vision_config": GEMMA4_TOWER | {"use_clipped_linears": True},
            "audio_config": AUDIO,
        },
    ),
}


def _tokenizer(folder):
    marks = {"boi_token": "<|vision_start|>", "eoi_token": "<|vision_end|>", "image_token": "<|image_pad|>"}
    marks |= {"boa_token": "x1", "eoa_token": "x2", "audio_token": "x3"}
    return transformers.AutoTokenizer.from_pretrained(folder, **marks)


def _template(mark):
    """The processors put the tokens around an image themselves."""
    return tiny.TEMPLATE.replace("<|vision_start|><|image_pad|><|vision_end|>", mark)


def _gemma3_processor(folder, values):
    side = values["vision_config"]["image_size"]
    images = transformers.Gemma3ImageProcessor(size={"height": side, "width": side})
    template, tokens = _template("<|vision_start|>"), values["mm_tokens_per_image"]
    transformers.Gemma3Processor(images, _tokenizer(folder), template, tokens).save_pretrained(folder)


def _gemma4_processor(folder, values):
    sizes = {name: values["vision_config"][name] for name in ("patch_size", "pooling_kernel_size")}
    transformers.Gemma4Processor(
        transformers.Gemma4AudioFeatureExtractor(),
        transformers.Gemma4ImageProcessor(max_soft_tokens=70, **sizes),
        _tokenizer(folder),
        transformers.Gemma4VideoProcessor(),
        _template("<|image_pad|>"),
    ).save_pretrained(folder)


PROCESSORS = {
    "Gemma3ForConditionalGeneration": _gemma3_processor,
    "Gemma4ForConditionalGeneration": _gemma4_processor,
}
