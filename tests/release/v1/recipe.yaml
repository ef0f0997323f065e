model_name_or_path: model
dataset_name: prompts.jsonl
eval_datasets: {held: prompts.jsonl}
reward_funcs:
  - graders.py:odd
  - {name: size, func: graders.py:sizes, args: {scale: 1e3}, keys: [total, first]}
reward_weights: [1, -0.5, 0.25]
snr_threshold: 0.5
num_generations: 4
per_device_train_batch_size: 4
steps_per_generation: 3
max_completion_length: 6
max_steps: 8
learning_rate: 1e-2
adam_epsilon: 1e-2
use_cpu: true
bf16: false
logging_steps: 1
log_completions: true
num_completions_to_print: 0
save_strategy: no
resume_from_checkpoint: true
output_dir: run
