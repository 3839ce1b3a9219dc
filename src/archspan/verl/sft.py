"""verl's SFT trainer has the actor's settings under shorter keys. They are read in `main_ppo`'s spelling."""

import math

from archspan.config.layout import fewest_replicas
from archspan.errors import UserError
from archspan.types import JsonObject
from archspan.verl.given import NO_LIMIT, Given, Native

ACTOR = "actor_rollout_ref.actor"
RENAMED = {
    "engine": "model_engine",
    "data.messages_key": "data.prompt_key",
    "data.max_length": "data.max_prompt_length",
    "data.max_token_len_per_gpu": f"{ACTOR}.ppo_max_token_len_per_gpu",
    "data.micro_batch_size_per_gpu": f"{ACTOR}.ppo_micro_batch_size_per_gpu",
    "data.use_dynamic_bsz": f"{ACTOR}.use_dynamic_bsz",
    "trainer.seed": "data.seed",
    "trainer.max_ckpt_to_keep": "trainer.max_actor_ckpt_to_keep",
    "model.path": "actor_rollout_ref.model.path",
}
DEFAULTS: JsonObject = {
    "data.train_batch_size": 256,
    "data.max_prompt_length": 1024,
    "trainer.project_name": "gsm8k-sft",
    "trainer.experiment_name": "test",
    "trainer.total_epochs": 4,
    "trainer.val_before_train": False,
    f"{ACTOR}.optim.lr": 1e-3,
    f"{ACTOR}.use_dynamic_bsz": True,
    f"{ACTOR}.ppo_max_token_len_per_gpu": 8192,
    f"{ACTOR}.ppo_micro_batch_size_per_gpu": 4,
}
# These pick one of Hydra's groups of defaults, which differ in nothing that is read here.
GROUPS = (("model", "hf_model"), ("optim", "fsdp"), ("optim", "megatron"))


def read(values: JsonObject) -> Given:
    engine = "megatron" if values.get("engine") == "megatron" else "fsdp_config"
    sections = {
        "model": "actor_rollout_ref.model",
        "engine": f"{ACTOR}.{engine}",
        "optim": f"{ACTOR}.optim",
        "checkpoint": f"{ACTOR}.checkpoint",
        "profiler": f"{ACTOR}.profiler",
        "data": "data",
        "trainer": "trainer",
        "archspan": "archspan",
    }
    given = Given({})
    given.written = {renamed: key for key, renamed in RENAMED.items()}
    for key, value in values.items():
        if (key, value) in GROUPS:
            continue
        section, _, rest = key.partition(".")
        if section not in sections or not (rest or key in RENAMED):
            raise UserError(f"{key}={value} is not a setting of verl's SFT trainer that can be translated.")
        renamed = RENAMED.get(key, f"{sections[section]}.{rest}")
        given.values[renamed], given.written[renamed] = value, key
    given.defaults = dict(DEFAULTS)
    if "trainer.n_gpus_per_node" not in given:
        _take_fewest_ranks(given)
    return given


def _take_fewest_ranks(given: Given) -> None:
    """The number of ranks is an argument of torchrun's, which the overrides alone do not have."""
    names = ("tensor_model", "pipeline_model", "context", "expert_model", "expert_tensor")
    tp, pp, cp, ep, etp = (int(given.number(f"~.actor.megatron.{name}_parallel_size")) for name in names)
    tp, pp, cp, ep = tp or 1, pp or 1, cp or 1, ep or 1
    etp = etp or (tp if ep > 1 else 1)
    ranks = fewest_replicas(tp, cp, ep, etp) * tp * pp * cp
    given.defaults["trainer.n_gpus_per_node"] = per_node = math.ceil(ranks / given.count("trainer.nnodes"))
    given.notes.append(
        f"Ranks on each node: {per_node}, the fewest that the layout allows. Pass torchrun's --nproc_per_node for more."
    )


def validation(given: Given) -> Native:
    """The last step is validated, whatever the interval."""
    return {"trainer.val_every": max(0, given.number("trainer.test_freq")) or NO_LIMIT}
