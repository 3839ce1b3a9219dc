# On-policy distillation: Qwen3-32B scores Qwen3-8B's own reasoning on maths, for eight H100s.
# First: archspan prepare dapo
# The layout is from `archspan plan`. For other GPUs: archspan plan dapo-distill-qwen3-8b --gpus N
model: {path: Qwen/Qwen3-8B}
teacher:
  path: Qwen/Qwen3-32B
  use_reward: false # the reward is only reported
  parallel: {dp: 8}
data: {train: data/dapo/train.parquet, val: data/dapo/val.parquet, max_prompt_tokens: 2048}
reward: {function: math, workers: 8}
rollout: {tp: 4, samples_per_prompt: 4, max_new_tokens: 8192, val_samples: 8}
optim: {lr: 2.0e-6, warmup_steps: 10}
parallel: {dp: 4, pp: 2}
engine: {offload: [parameters, gradients, optimizer]} # a node needs about 750 GiB of host memory
trainer: {steps: 200, prompts_per_step: 128, val_every: 20, output_dir: runs/dapo-distill-qwen3-8b}
