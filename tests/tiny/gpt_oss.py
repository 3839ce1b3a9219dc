"""GPT-OSS. Its limit is low enough to clamp."""

GPT_OSS = {
    "head_dim": 12,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "sliding_window": 6,
    "layer_types": ["sliding_attention", "full_attention", "full_attention", "sliding_attention"],
    "swiglu_alpha": 1.3,
    "swiglu_limit": 0.9,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 300.0,
        "factor": 32.0,
        "original_max_position_embeddings": 16,
        "beta_fast": 2.0,
        "beta_slow": 0.5,
        "truncate": False,
    },
}
SPARSE = {
    # As in the published models, the second projection is square, and so does not show which way it lies.
    "gpt-oss": ("GptOssForCausalLM", GPT_OSS | {"intermediate_size": 32}),
    # Two ranks divide none of its sizes.
    "gpt-oss-odd": (
        "GptOssForCausalLM",
        GPT_OSS
        | {"hidden_size": 27, "intermediate_size": 11, "num_attention_heads": 9, "num_key_value_heads": 3}
        | {"attention_bias": False, "tie_word_embeddings": True},
    ),
}
