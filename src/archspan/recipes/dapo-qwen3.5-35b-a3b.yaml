# Long reasoning on maths with Qwen3.5, a hybrid mixture of experts, for four nodes of eight H100s in a Ray cluster.
# First: archspan prepare dapo
# Name vLLM's environment with rollout.servers.python=..., unless it is installed beside Archspan.
# The layout is from `archspan plan`. For other GPUs: archspan plan dapo-qwen3.5-35b-a3b --gpus N
model: {path: Qwen/Qwen3.5-35B-A3B, freeze_vision: true} # the data has no images
data: {train: data/dapo/train.parquet, val: data/dapo/val.parquet, max_prompt_tokens: 2048}
reward: {function: math, workers: 32}
rollout:
  backend: vllm
  servers: {tp: 4, memory_fraction: 0.7}
  samples_per_prompt: 16
  max_new_tokens: 16384
  val_samples: 32
  val_temperature: 1.0
  val_top_p: 0.7
algorithm:
  advantage: grpo
  clip_high: 0.28
  dual_clip: 10
  overlong_buffer: 4096
  overlong_penalty: 0.5
  importance: token # the server and the trainer do not always pick the same experts
optim: {lr: 1.0e-6, warmup_steps: 20, weight_decay: 0.1}
parallel: {dp: 2, pp: 2, cp: 8, ep: 8}
cluster: {address: auto}
trainer: {steps: 300, prompts_per_step: 256, updates_per_step: 4, val_every: 10, save_every: 10, output_dir: runs/dapo-qwen3.5-35b-a3b}
