"""Qwen3.5 and Qwen3-Next."""

import transformers

LINEAR, FULL = "linear_attention", "full_attention"
ROPE = {"rope_type": "default", "rope_theta": 300.0, "partial_rotary_factor": 0.5}
HYBRID = {
    "layer_types": [LINEAR, FULL, LINEAR, FULL],
    "head_dim": 16,
    "attention_bias": True,
    "linear_conv_kernel_dim": 3,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 10,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "rope_parameters": ROPE | {"mrope_section": [2, 1, 1]},
}
ODD_HEADS = {"linear_num_key_heads": 3, "num_key_value_heads": 1, "linear_conv_kernel_dim": 5}
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 12,
    "shared_expert_intermediate_size": 19,
}
IMAGES = {
    "image_token_id": 5,
    "video_token_id": 6,
    "vision_start_token_id": 3,
    "vision_end_token_id": 4,
    "vision_config": {
        "depth": 2,
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_heads": 2,
        "patch_size": 4,
        "out_hidden_size": 32,
        "num_position_embeddings": 16,
    },
}

DENSE = {"qwen3.5": ("Qwen3_5ForCausalLM", HYBRID | ODD_HEADS | {"tie_word_embeddings": True})}
SPARSE = {
    "qwen3.5-moe": ("Qwen3_5MoeForCausalLM", HYBRID | EXPERTS),
    "qwen3-next": (
        "Qwen3NextForCausalLM",
        HYBRID | EXPERTS | {"norm_topk_prob": False, "mlp_only_layers": [2], "rope_parameters": ROPE},
    ),
}
VISION = {
    "qwen3.5-vl": ("Qwen3_5ForConditionalGeneration", IMAGES | {"text_config": HYBRID}),
    "qwen3.5-vl-moe": ("Qwen3_5MoeForConditionalGeneration", IMAGES | {"text_config": HYBRID | EXPERTS}),
}


def write_processor(folder, values):
    patch = values["vision_config"]["patch_size"]
    images = transformers.Qwen2VLImageProcessor(
        size={"shortest_edge": 4 * patch**2, "longest_edge": 64 * patch**2},
        patch_size=patch,
        merge_size=2,
        temporal_patch_size=2,
    )
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    videos = transformers.Qwen3VLVideoProcessor()
    processor = transformers.Qwen3VLProcessor(
        images, tokenizer, videos, chat_template=tokenizer.chat_template
    )
    processor.save_pretrained(folder)


PROCESSORS = {architecture: write_processor for architecture, _ in VISION.values()}
