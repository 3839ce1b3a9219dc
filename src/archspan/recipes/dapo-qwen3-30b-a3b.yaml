# DAPO (Yu et al. 2025), for four nodes of eight 80 GB GPUs in a Ray cluster. First: archspan prepare dapo
# Name vLLM's environment with rollout.servers.python=..., unless it is installed beside Archspan.
model: {path: Qwen/Qwen3-30B-A3B-Base}
data: {train: data/dapo/train.parquet, val: data/dapo/val.parquet, max_prompt_tokens: 2048}
reward: {function: math, workers: 32}
rollout:
  backend: vllm
  servers: {tp: 4, memory_fraction: 0.6}
  samples_per_prompt: 16
  max_new_tokens: 20480
  val_samples: 32
  val_temperature: 1.0
  val_top_p: 0.7
algorithm:
  advantage: grpo
  clip_high: 0.28
  dual_clip: 10
  dynamic_sampling: score
  overlong_buffer: 4096
  overlong_penalty: 0.5 # the paper's 1.0, for rewards of 0 and 1 instead of -1 and 1
  importance: token # the server and the trainer do not always pick the same experts
optim: {lr: 1.0e-6, warmup_steps: 20, weight_decay: 0.1}
parallel: {dp: 8, tp: 4, ep: 8}
cluster: {address: auto}
trainer: {steps: 300, prompts_per_step: 512, updates_per_step: 16, val_every: 10, save_every: 10, output_dir: runs/dapo-qwen3-30b-a3b}
