# The quickstart's sums as chats, learned by imitation. About a minute on two CPU cores.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: builtin:sum_chats/train
  val: builtin:sum_chats/val
optim:
  lr: 3.0e-5
trainer:
  steps: 20
  prompts_per_step: 16
  val_every: 10
  keep_last: 1
  output_dir: runs/quickstart-sft
