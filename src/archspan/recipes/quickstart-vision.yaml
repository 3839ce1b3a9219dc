# A 256M vision-language model learns to count the shapes in a picture and to answer with the digit alone.
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  freeze_vision: true # its backward pass would take most of a CPU's time
data:
  train: builtin:shapes/train
  val: builtin:shapes/val
  processor_kwargs: {do_image_splitting: false} # one 512x512 tile a picture, not 17
reward:
  function: last_number
  workers: 1
rollout:
  samples_per_prompt: 16
  max_new_tokens: 6
optim:
  lr: 1.0e-5
trainer:
  steps: 20
  prompts_per_step: 5
  val_every: 10
  keep_last: 1
  output_dir: runs/quickstart-vision
