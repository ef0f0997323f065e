model_name_or_path: model
use_peft: true
lora_r: 2
lora_dropout: 0
lora_target_modules: [v_proj, down_proj]
dataset_name: prompts.jsonl
num_generations: 4
max_completion_length: 4
learning_rate: 3e-2
adam_epsilon: 1e-2
use_cpu: true
bf16: false
logging_steps: 1
resume_from_checkpoint: true
eval_datasets: {held: held.jsonl}
reward_funcs:
  - graders.py:odd
  - {name: size, func: graders.py:sizes, args: {scale: 1e3}, keys: [total, first, last]}
reward_goals:
  size_total: {at_most: 0.45}
  size_first: {at_least: 0.14, at_most: 0.2, weight: 0.5}
  size_last: {only_if: odd, weight: {0: 0, 8: 1}}
per_device_train_batch_size: 4
steps_per_generation: 3
max_steps: 8
per_device_eval_batch_size: 24
eval_strategy: steps
eval_steps: 2
save_steps: 2
save_total_limit: 2
load_best_model_at_end: true
log_completions: true
num_completions_to_print: 0
output_dir: stopped/goals
