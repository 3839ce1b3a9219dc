# Check it with `archspan train config.yaml --dry-run`, from this folder. Then run it without --dry-run.
# Any key can be overridden on the command line, as in trainer.steps=50.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct # a hub name, or a folder

data:
  train: train.jsonl # Parquet, JSON, JSON Lines or CSV, with a `prompt` column
  val: val.jsonl

reward:
  function: reward.py:compute_score

rollout:
  samples_per_prompt: 8 # the responses to one prompt are compared with each other
  max_new_tokens: 16

optim:
  lr: 1.0e-5 # models of billions of parameters want about 1.0e-6

trainer:
  steps: 20
  prompts_per_step: 8
  val_every: 10
  output_dir: run # the same command resumes what is in here
