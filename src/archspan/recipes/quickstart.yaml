# A 135M model learns to add two-digit numbers and to answer briefly. A few minutes on two CPU cores.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: builtin:sums/train
  val: builtin:sums/val
reward:
  function: last_number
  workers: 1
rollout:
  samples_per_prompt: 8
  max_new_tokens: 16
  val_temperature: 1.0 # held-out accuracy is that of sampled answers, as in training
optim:
  lr: 1.0e-5
trainer:
  steps: 30
  prompts_per_step: 8
  val_every: 15
  keep_last: 1
  output_dir: runs/quickstart
