"""GLM-4.7-Flash, MiniMax-M2, and the families with sparse attention."""

from tiny import LATENT, SIGMOID, rope

# With fewer heads, scores would tie at 0, and no two top-k's break ties alike.
INDEXER = {"index_topk": 9, "index_n_heads": 24, "index_head_dim": 14}
MINIMAX = {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 14, "head_dim": 12}

SPARSE = {
    "deepseek-v3.2": (
        "DeepseekV32ForCausalLM",
        SIGMOID
        | LATENT
        | INDEXER
        | rope("yarn", factor=32.0, original_max_position_embeddings=16, mscale=1.0, mscale_all_dim=0.7),
    ),
    "glm-5": (
        "GlmMoeDsaForCausalLM",
        SIGMOID
        | LATENT
        | INDEXER
        | {"num_hidden_layers": 5, "indexer_types": ["full", "shared", "full", "full", "shared"]},
    ),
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
