# A 135M model learns to answer as a 360M one does, from its own samples and with no reward.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
teacher:
  path: HuggingFaceTB/SmolLM2-360M-Instruct
  top_k: 32
data:
  train: builtin:sums/train
  val: builtin:sums/val
rollout:
  samples_per_prompt: 1
  max_new_tokens: 16
optim:
  lr: 3.0e-5
trainer:
  steps: 10
  prompts_per_step: 16
  val_every: 5
  keep_last: 1
  output_dir: runs/quickstart-distill
