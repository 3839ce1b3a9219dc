# GRPO on geometry diagrams, for eight 80 GB GPUs. First: archspan prepare geometry3k
# Name vLLM's environment with rollout.servers.python=..., unless it is installed beside Archspan.
model: {path: Qwen/Qwen2.5-VL-7B-Instruct}
data: {train: data/geometry3k/train.parquet, val: data/geometry3k/val.parquet, max_prompt_tokens: 1024}
reward: {function: geometry3k, workers: 8}
rollout: {backend: vllm, samples_per_prompt: 5, max_new_tokens: 2048}
algorithm: {advantage: grpo, kl_coef: 0.01}
optim: {lr: 1.0e-6}
parallel: {dp: 4, tp: 2}
trainer: {epochs: 15, prompts_per_step: 512, updates_per_step: 4, val_every: 5, output_dir: runs/geometry3k-qwen2.5-vl-7b}
