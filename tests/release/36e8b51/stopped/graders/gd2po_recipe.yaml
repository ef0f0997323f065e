format_version: 1
model_name_or_path: model
use_peft: true
lora_r: 2
lora_dropout: 0
lora_target_modules:
- v_proj
- down_proj
dataset_name: prompts.jsonl
max_completion_length: 4
learning_rate: 0.03
adam_epsilon: 0.01
use_cpu: true
bf16: false
logging_steps: 1
resume_from_checkpoint: true
reward_funcs:
- graders.py:odd
- graders.py:constant
- name: tests
  func: graders.py:flaky
  keys:
  - passed
  - style
  when:
    data_source:
    - code
  concurrency: 2
  timeout: 60
  on_error: missing
- name: rubric
  judge: grader
  when:
    data_source:
    - math
  concurrency: 2
  timeout: 60
  args:
    reference_column: answer
    criteria:
      clear: Is it clear?
      task:
        column: rubric
reward_weights:
- 1.0
- 1.0
- 1.0
- 0.5
- 1.0
- -0.5
snr_threshold: 0.5
shuffle_dataset: false
num_generations: 2
per_device_train_batch_size: 4
max_steps: 11
save_strategy: 'no'
output_dir: stopped/graders
multi_objective_aggregation: normalize_then_sum
conflict_filter: snr
query_reweighting: true
advantage_normalization: token
drop_flat_groups: false
target_keep_fraction: null
reward_goals: null
max_prompt_length: null
overlong_prompts: drop
merge_adapter: false
skip_dropped_rollouts: true
share_prompts: true
token_budget: null
refill_rounds: 0
