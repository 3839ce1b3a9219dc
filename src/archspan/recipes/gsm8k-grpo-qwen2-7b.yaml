# GRPO, for eight 80 GB GPUs. First: archspan prepare gsm8k
# Name vLLM's environment with rollout.servers.python=..., unless it is installed beside Archspan.
model: {path: Qwen/Qwen2-7B-Instruct}
data: {train: data/gsm8k/train.parquet, val: data/gsm8k/val.parquet, max_prompt_tokens: 512}
reward: {function: gsm8k, workers: 8}
rollout: {backend: vllm, samples_per_prompt: 5, max_new_tokens: 1024}
algorithm: {advantage: grpo, kl_coef: 0.001}
optim: {lr: 1.0e-6}
parallel: {dp: 4, tp: 2}
trainer: {epochs: 15, prompts_per_step: 1024, updates_per_step: 4, val_every: 5, output_dir: runs/gsm8k-grpo-qwen2-7b}
