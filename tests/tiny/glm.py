"""GLM-4.7-Flash and MiniMax-M2."""

from tiny import LATENT, SIGMOID

MINIMAX = {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 14, "head_dim": 12}

SPARSE = {
    "glm4-moe-lite": (
        "Glm4MoeLiteForCausalLM",
        SIGMOID | LATENT | {"mlp_layer_types": ["dense", "sparse", "dense", "sparse"]},
    ),
    # Tensor parallelism pads its three key heads.
    "minimax-m2": (
        "MiniMaxM2ForCausalLM",
        MINIMAX | {"rotary_dim": 6, "num_attention_heads": 6, "num_key_value_heads": 3},
    ),
}
