# A 135M model learns to look up a price with a tool, where at first it mostly makes one up.
# A few minutes on two CPU cores.
# rollout.agent=archspan.recipes.shop_agent:without_tool takes the tool away.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: builtin:prices/train
  val: builtin:prices/val
reward:
  function: last_number # of the model's own words: a call earns nothing by itself
  workers: 1
rollout:
  agent: archspan.recipes.shop_agent:agent
  samples_per_prompt: 8
  max_new_tokens: 48 # two turns, and the tool's result between them
optim:
  lr: 1.0e-5
trainer:
  steps: 10
  prompts_per_step: 8
  val_every: 5
  keep_last: 1
  output_dir: runs/quickstart-agent
