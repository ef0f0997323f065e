format_version: 1
model_name_or_path: model
dataset_name: prompts.jsonl
eval_datasets:
  held: prompts.jsonl
reward_funcs:
- graders.py:odd
- name: size
  func: graders.py:sizes
  args:
    scale: 1000.0
  keys:
  - total
  - first
reward_weights:
- 1.0
- -0.5
- 0.25
snr_threshold: 0.5
num_generations: 4
per_device_train_batch_size: 4
steps_per_generation: 3
max_completion_length: 6
max_steps: 8
learning_rate: 0.01
adam_epsilon: 0.01
use_cpu: true
bf16: false
logging_steps: 1
log_completions: true
num_completions_to_print: 0
save_strategy: 'no'
resume_from_checkpoint: true
output_dir: run
multi_objective_aggregation: normalize_then_sum
conflict_filter: snr
query_reweighting: true
advantage_normalization: token
drop_flat_groups: false
target_keep_fraction: null
max_prompt_length: null
overlong_prompts: drop
skip_dropped_rollouts: true
share_prompts: true
