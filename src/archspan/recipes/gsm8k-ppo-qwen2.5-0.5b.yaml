# PPO with a critic, for one 80 GB GPU. First: archspan prepare gsm8k
model: {path: Qwen/Qwen2.5-0.5B-Instruct}
data: {train: data/gsm8k/train.parquet, val: data/gsm8k/val.parquet, max_prompt_tokens: 512}
reward: {function: gsm8k}
rollout: {samples_per_prompt: 1, max_new_tokens: 512}
algorithm: {advantage: gae, kl_coef: 0.001, kl_in: reward, kl_estimator: k1}
optim: {lr: 1.0e-6}
critic: {optim: {lr: 1.0e-5}}
trainer: {epochs: 15, prompts_per_step: 256, updates_per_step: 4, val_every: 10, output_dir: runs/gsm8k-ppo-qwen2.5-0.5b}
