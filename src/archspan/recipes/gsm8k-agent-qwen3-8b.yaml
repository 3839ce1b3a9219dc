# An agent that may call a calculator over several turns, trained by GRPO, for eight H100s.
# Put your own tools in rollout.tools. First: archspan prepare gsm8k
# The layout is from `archspan plan`. For other GPUs: archspan plan gsm8k-agent-qwen3-8b --gpus N
model: {path: Qwen/Qwen3-8B}
data:
  train: data/gsm8k/train.parquet
  val: data/gsm8k/val.parquet
  max_prompt_tokens: 1024 # with the tools' descriptions
  system_prompt: Use the calculator for all arithmetic.
  template_kwargs: {enable_thinking: false}
reward: {function: gsm8k, workers: 8}
rollout:
  tools: [calculator]
  max_turns: 8
  tp: 2
  samples_per_prompt: 8
  max_new_tokens: 2048 # all turns, and the tool's results between them
algorithm: {advantage: grpo}
optim: {lr: 1.0e-6}
parallel: {dp: 4, pp: 2}
trainer: {epochs: 3, prompts_per_step: 256, updates_per_step: 2, val_every: 10, output_dir: runs/gsm8k-agent-qwen3-8b}
