# The quickstart's sums as pairs: the bare number is chosen over a sentence. `archspan reward-model` takes it too.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: builtin:sum_pairs/train
  val: builtin:sum_pairs/val
optim:
  lr: 5.0e-6
trainer:
  steps: 10
  prompts_per_step: 16
  val_every: 10
  keep_last: 1
  output_dir: runs/quickstart-dpo
