format_version: 1
model_name_or_path: model
use_peft: true
lora_r: 2
lora_dropout: 0
lora_target_modules:
- v_proj
- down_proj
dataset_name: prompts.jsonl
eval_datasets:
  held: held.jsonl
num_generations: 4
num_generations_eval: 1
max_completion_length: 4
learning_rate: 0.03
adam_epsilon: 0.01
per_device_train_batch_size: 4
per_device_eval_batch_size: 40
eval_strategy: steps
use_cpu: true
bf16: false
logging_steps: 1
resume_from_checkpoint: true
require_goals: true
reward_funcs:
- func: graders.py:odd
  range:
  - 0
  - 1
- func: graders.py:size
  range:
  - 0
  - 1
reward_goals:
  odd:
  - {}
  - at_least: start - 0.8
    per: source
  size:
  - at_most: 0.8
  - at_most: 0.7
    share: 0.4
start_prompts: 32
steps_per_generation: 3
max_steps: 6
eval_steps: 2
save_strategy: 'no'
output_dir: stopped/slices
multi_objective_aggregation: normalize_then_sum
conflict_filter: snr
snr_threshold: 0.8
query_reweighting: true
advantage_normalization: token
drop_flat_groups: false
target_keep_fraction: null
max_prompt_length: null
overlong_prompts: drop
merge_adapter: false
skip_dropped_rollouts: true
share_prompts: true
token_budget: null
refill_rounds: 0
refill_rewards: null
