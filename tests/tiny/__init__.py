"""Tiny random models of every family, with a non-default value wherever a config has room for one."""

import copy
import importlib
import pkgutil

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from archspan.verify.miniature import randomize

SPECIAL = [
    "<|pad|>",
    "<|im_start|>",
    "<|im_end|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image_pad|>",
    "<|video_pad|>",
]
VOCABULARY = 267  # no layout divides it
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | map(attribute='function.name') | join(' ') }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}"
    "{% if m.role == 'tool' %}"  # like Qwen's, it joins consecutive tool messages into one turn
    "{% if loop.first or loop.previtem.role != 'tool' %}<|im_start|>user{{ '\\n' }}{% endif %}[{{ m.content }}]"
    "{% if loop.last or loop.nextitem.role != 'tool' %}<|im_end|>{{ '\\n' }}{% endif %}"
    "{% else %}<|im_start|>{{ m.role }}{{ '\\n' }}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>{{ '\\n' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)

BASE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 46,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-3,
    "rope_parameters": {"rope_type": "default", "rope_theta": 300.0},
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
WINDOWS = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
SIGMOID = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 12,
    "n_group": 4,
    "topk_group": 2,
    "n_shared_experts": 2,
    "routed_scaling_factor": 1.7,
    "first_k_dense_replace": 1,
}
LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 12,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
}


def rope(kind, **values):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 300.0, **values}}


LLAMA3 = rope(
    "llama3", factor=4.0, low_freq_factor=1.0, high_freq_factor=3.0, original_max_position_embeddings=16
)
YARN = rope("yarn", factor=32.0, original_max_position_embeddings=16)
LONGROPE = rope(
    "longrope",
    short_factor=[1.0, 1.1, 1.2, 1.3],
    long_factor=[2.0, 3.0, 4.0, 5.0],
    original_max_position_embeddings=26,
)
GRID = {"image_token_id": 5, "video_token_id": 6, "vision_start_token_id": 3, "vision_end_token_id": 4}
GRID_TOWER = {
    "depth": 2,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_heads": 2,
    "patch_size": 4,
    "out_hidden_size": 32,
}
DEEPSTACK = GRID_TOWER | {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16}
THREE_AXES = rope("default", mrope_section=[2, 1, 1])
IDEFICS_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 4,
}

DENSE = {
    "llama": ("LlamaForCausalLM", {"head_dim": 12, "attention_bias": True, "mlp_bias": True} | LLAMA3),
    "llama-tied": ("LlamaForCausalLM", {"tie_word_embeddings": True, "vocab_size": 65, "hidden_act": "gelu"}),
    "llama-odd-heads": (
        "LlamaForCausalLM",
        {
            "hidden_size": 36,
            "num_attention_heads": 9,
            "num_key_value_heads": 3,
            "num_hidden_layers": 5,
            "intermediate_size": 47,
        },
    ),
    "llama-one-key-head": ("LlamaForCausalLM", {"num_key_value_heads": 1} | rope("linear", factor=3.0)),
    "llama-dynamic": ("LlamaForCausalLM", {"max_position_embeddings": 26} | rope("dynamic", factor=4.0)),
    "llama-longrope": ("LlamaForCausalLM", LONGROPE),
    "mistral": ("MistralForCausalLM", {"sliding_window": 6, "head_dim": 12}),
    "qwen2": ("Qwen2ForCausalLM", WINDOWS | YARN | {"tie_word_embeddings": True}),
    "qwen3": ("Qwen3ForCausalLM", WINDOWS | {"head_dim": 12, "attention_bias": True}),
}
SPARSE = {
    "mixtral": (
        "MixtralForCausalLM",
        {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32},
    ),
    "qwen2-moe": (
        "Qwen2MoeForCausalLM",
        EXPERTS | {"shared_expert_intermediate_size": 19, "mlp_only_layers": [2]},
    ),
    "qwen3-moe": (
        "Qwen3MoeForCausalLM",
        EXPERTS | {"norm_topk_prob": True, "head_dim": 12, "moe_intermediate_size": 11},
    ),
    "glm4-moe": (
        "Glm4MoeForCausalLM",
        SIGMOID
        | {"head_dim": 16, "use_qk_norm": True, "attention_bias": True}
        | rope("default", partial_rotary_factor=0.5),
    ),
    "deepseek-v3": (
        "DeepseekV3ForCausalLM",
        SIGMOID
        | LATENT
        | rope("yarn", factor=32.0, original_max_position_embeddings=16, mscale=1.0, mscale_all_dim=0.7),
    ),
    "deepseek-v3-plain": (
        "DeepseekV3ForCausalLM",
        SIGMOID | LATENT | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False},
    ),
}
CLASSIFIERS = {
    "reward-model": ("LlamaForSequenceClassification", {"num_labels": 1}),
    "token-classifier": ("Qwen2ForTokenClassification", {"num_labels": 1}),
    "three-labels": ("Qwen3ForSequenceClassification", {"num_labels": 3, "head_dim": 8}),
}
VISION = {
    "qwen2.5-vl": (
        "Qwen2_5_VLForConditionalGeneration",
        GRID
        | {
            "text_config": THREE_AXES,
            "vision_config": GRID_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]},
        },
    ),
    "qwen3-vl": (
        "Qwen3VLForConditionalGeneration",
        GRID
        | {
            "text_config": THREE_AXES | {"head_dim": 8},
            "vision_config": DEEPSTACK,
            "tie_word_embeddings": True,
        },
    ),
    "qwen3-vl-moe": (
        "Qwen3VLMoeForConditionalGeneration",
        GRID | {"text_config": THREE_AXES | EXPERTS | {"head_dim": 8}, "vision_config": DEEPSTACK},
    ),
    **{
        name.lower(): (
            f"{name}ForConditionalGeneration",
            {
                "image_token_id": 5,
                "pad_token_id": 0,
                "text_config": {"model_type": "llama"},
                "vision_config": IDEFICS_TOWER,
            },
        )
        for name in ("Idefics3", "SmolVLM")
    },
}
UNBRIDGED = {
    "olmo2": ("Olmo2ForCausalLM", {}),
    "gemma2": (
        "Gemma2ForCausalLM",
        {
            "head_dim": 8,
            "sliding_window": 6,
            "attn_logit_softcapping": 1.5,
            "final_logit_softcapping": 3.0,
            "query_pre_attn_scalar": 5,
        },
    ),
    "granite": (
        "GraniteForCausalLM",
        {"logits_scaling": 3.0, "embedding_multiplier": 2.0, "attention_multiplier": 0.2},
    ),
    "cohere": ("CohereForCausalLM", {"logit_scale": 0.3}),
    "phi": ("PhiForCausalLM", {}),
    "phimoe": ("PhimoeForCausalLM", {"num_local_experts": 3, "num_experts_per_tok": 2, "sliding_window": 6}),
    "olmoe": ("OlmoeForCausalLM", {"num_experts": 3, "num_experts_per_tok": 2}),
}
PROCESSORS = {}  # by architecture: a function of the folder and the config's values, which writes its processor
# A file beside this one can add to these tables.
for module in pkgutil.iter_modules(__path__):
    tables = vars(importlib.import_module(f"{__name__}.{module.name}"))
    for table in ("DENSE", "SPARSE", "VISION", "PROCESSORS"):
        globals()[table].update(tables.get(table, {}))
MODELS = DENSE | SPARSE | CLASSIFIERS | VISION


def tokenizer():
    """Bytes, and one merge: `ab` is a token."""
    pieces = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab", "x1", "x2", "x3"]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [("a", "b")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<|pad|>",
        eos_token="<|im_end|>",
        extra_special_tokens=SPECIAL,
        chat_template=TEMPLATE,
    )


def build(architecture, values, seed=0):
    kind, values = getattr(transformers, architecture), copy.deepcopy(values)
    if "text_config" in values:
        values["text_config"] = copy.deepcopy(BASE) | values["text_config"]
    else:
        values = copy.deepcopy(BASE) | values
    return randomize(kind._from_config(kind.config_class(**values), dtype=torch.float32), seed).eval()


def write(name, folder, seed=0, dtype=torch.float32, **changes):
    architecture, values = (MODELS | UNBRIDGED).get(name, (name, {}))
    build(architecture, values | changes, seed).to(dtype).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    if architecture in PROCESSORS:
        PROCESSORS[architecture](folder, values | changes)
    if architecture.startswith("Qwen") and "VL" in architecture:
        patch = (values | changes)["vision_config"]["patch_size"]
        sizes = {"patch_size": patch, "merge_size": 2, "temporal_patch_size": 2}
        images = transformers.Qwen2VLImageProcessor(
            size={"shortest_edge": 4 * patch**2, "longest_edge": 64 * patch**2}, **sizes
        )
        videos = (
            transformers.Qwen3VLVideoProcessor()
            if "3" in architecture
            else transformers.Qwen2VLVideoProcessor()
        )
        processor = getattr(
            transformers, "Qwen3VLProcessor" if "3" in architecture else "Qwen2_5_VLProcessor"
        )
        processor(images, tokenizer(), videos, chat_template=TEMPLATE).save_pretrained(folder)
    return folder
