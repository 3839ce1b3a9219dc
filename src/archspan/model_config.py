"""A model folder's config, as transformers' own class reads it. Code from the folder never runs."""

from pathlib import Path

import transformers

# Model types that are another one under a new name, and for which transformers has no class.
SAME_MODEL_TYPE = {"kimi_k2": "deepseek_v3"}


def load_model_config(folder: Path) -> transformers.PreTrainedConfig:
    values, _ = transformers.PreTrainedConfig.get_config_dict(folder)
    if same := SAME_MODEL_TYPE.get(values.get("model_type", "")):
        return transformers.AutoConfig.for_model(**values | {"model_type": same})
    return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
