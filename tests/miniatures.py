"""A tiny random model of any architecture that transformers has, from its config's defaults."""

import copy
import dataclasses

import torch
import transformers

from archspan.verify.miniature import randomize

VOCABULARY, WIDTH, HEADS, LAYERS, WINDOW = 267, 32, 4, 4, 6
MOST_PARAMETERS = 3_000_000

DEPTHS = "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers"
# Each size, and the fields that get it if they are set.
SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size decoder_vocab_size",
    WIDTH: "hidden_size d_model n_embd n_embed emb_dim embed_dim embedding_size word_embed_proj_dim lru_width "
    "input_embedding_size output_embedding_size attention_hidden_size cross_attention_hidden_size",
    48: "intermediate_size ffn_dim d_ff dff d_inner n_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dim_ff "
    "dense_intermediate_size intermediate_size_mlp feed_forward_size mlp_intermediate_size "
    "prefix_dense_intermediate_size",
    16: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank o_lora_rank moe_latent_size index_head_dim "
    "router_hidden_size index_n_heads indexer_n_heads mamba_chunk_size chunk_size",
    8: "head_dim d_head dim_head kv_channels qk_nope_head_dim qk_rope_head_dim v_head_dim attention_head_size "
    "linear_key_head_dim linear_value_head_dim linear_head_dim global_head_dim swa_head_dim swa_v_head_dim "
    "hidden_size_per_layer_input mamba_d_state state_size ssm_state_size laurel_rank adapter_rank index_topk "
    "indexer_head_dim",
    HEADS: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads "
    "encoder_attention_heads num_decoder_attention_heads linear_num_value_heads linear_num_heads "
    "swa_num_attention_heads rotary_dim num_experts num_local_experts n_routed_experts moe_num_experts "
    "zero_expert_num",
    2: "num_key_value_heads num_kv_heads swa_num_key_value_heads linear_num_key_heads num_experts_per_tok moe_k "
    "moe_topk num_experts_per_token top_k_experts o_groups depth "
    "num_global_key_value_heads",
    1: "n_group topk_group first_k_dense_replace n_groups mamba_n_groups num_dense_layers",
    WINDOW: "sliding_window window_size attention_window_size attention_chunk_size sliding_window_size",
    256: "max_position_embeddings n_positions n_ctx max_seq_len max_target_positions",
    0: "num_kv_shared_layers num_nextn_predict_layers",
}
SIZE_OF = {name: size for size, names in SIZES.items() for name in names.split()}
SIZE_OF |= dict.fromkeys(DEPTHS.split(), LAYERS)
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
# What the rules above get wrong, by model type.
CHANGES = {
    "bamba": {"mamba_n_heads": 8, "mamba_d_head": 8, "attn_layer_indices": [1]},
    "falcon_h1": {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_ssm": 64},
    "granitemoehybrid": {"mamba_n_heads": 8, "mamba_d_head": 8, "layer_types": ["mamba", "attention"] * 2},
    "mamba2": {"num_heads": 8},
    "nemotron_h": {"mamba_num_heads": 8, "mamba_head_dim": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "nemotron": {"num_key_value_heads": 2},
    "zaya": {"num_experts_per_tok": 1},
    "kolibri1_1": {"head_dim": 16},
    "roc_bert": {"pronunciation_embed_dim": 8, "shape_embed_dim": 8},
    "gemma3n_text": {"intermediate_size": 48, "activation_sparsity_pattern": [0.5, 0.0, 0.0, 0.0]},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 300.0, "clip_qkv": 8.0}},
    "youtu": {"pad_token_id": None},  # transformers zeroes that row of its head at each load
    # Its attention is not scaled, so more random layers amplify rounding.
    "gemma4_unified_text": {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    "dots1": {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "ministral": {"head_dim": 8},
    "hunyuan_v1_dense": {"head_dim": 8},
    "hunyuan_v1_moe": {"head_dim": 8},
    "zamba": {
        "attn_layer_period": 1,
        "attn_layer_offset": 0,
        "num_hidden_layers": 5,
        "attention_hidden_size": 64,
    },
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2, "n_mamba_heads": 8},
    "reformer": {
        "attn_layers": ["local"] * 2,
        "axial_pos_embds": False,
        "local_attn_chunk_length": 64,
    },
}


def small_config(kind, **changes):
    default = kind()
    values = {}
    layers = next((vars(default)[name] for name in DEPTHS.split() if vars(default).get(name)), None)
    for field in dataclasses.fields(kind):
        name, value = field.name, vars(default).get(field.name)
        is_given = field.default is not None
        if isinstance(value, transformers.PreTrainedConfig):
            values[name] = small_config(type(value))
        elif name in TOKENS:
            values[name] = TOKENS[name]
        elif name.endswith(("token_id", "token_index")) and isinstance(value, int):
            values[name] = 3 + len(values) % 4
        elif name in SIZE_OF and isinstance(value, int) and value and is_given:
            values[name] = SIZE_OF[name]
        elif name.endswith("types") and isinstance(value, list) and len(value) == layers:
            values[name] = (list(dict.fromkeys(value)) * LAYERS)[:LAYERS]
    if "kv_lora_rank" in values and "num_key_value_heads" in values:
        values["num_key_value_heads"] = HEADS
    if "is_decoder" in {field.name for field in dataclasses.fields(kind)}:
        values["is_decoder"] = True
    return kind(**values | copy.deepcopy(CHANGES.get(kind.model_type, {})) | changes)


def build(architecture, **changes):
    kind = getattr(transformers, architecture)
    config = small_config(kind.config_class, **changes)
    with torch.device("meta"):
        parameters = kind._from_config(copy.deepcopy(config)).num_parameters()
    if parameters > MOST_PARAMETERS:
        raise ValueError(f"it still has {parameters:,} parameters")
    torch.manual_seed(0)
    model = kind._from_config(config, dtype=torch.float32).eval()
    # Tables and constants stay as they are.
    kept = {name: own.clone() for name, own in model.named_buffers() if not name.endswith("correction_bias")}
    randomize(model).load_state_dict(kept, strict=False)
    return model
