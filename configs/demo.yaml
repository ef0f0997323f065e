# Teaches a 135M model to call tools within two bounds, and ends with a verdict: gd2po train --config demo
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dtype: bfloat16
bf16: true
use_peft: true
lora_r: 16
lora_alpha: 32
lora_dropout: 0
lora_target_modules: [q_proj, v_proj, down_proj]

dataset_name: builtin:tool_calls
reward_funcs:
  - {name: correctness, func: tool_correctness_reward}
  - {name: thought, func: think_length_reward, args: {target_words: 20}}
  - {name: format, func: tool_format_reward}
  - {name: tokens, func: completion_length}
reward_goals:
  thought: {weight: 0.3}  # it matters less than correctness
  format: {at_least: 0.85}
  tokens: {at_most: 53}  # this one costs something: a longer thought earns more
require_goals: true

num_generations: 4
per_device_train_batch_size: 16  # rollouts: 4 prompts a step
max_completion_length: 64
temperature: 0.8
learning_rate: 1e-3
lr_scheduler_type: linear
max_steps: 15
activation_checkpointing: false

per_device_eval_batch_size: 67  # all held-out prompts at once
num_generations_eval: 1

output_dir: outputs/demo
logging_steps: 1
save_strategy: "no"
