# As accurate as possible on GSM8K, in the right format and within a budget of tokens. This has not been run on a GPU.
#   pip install ".[math,vllm]"
#   gd2po train --config reasoning
# Sized for one GPU of 40 GB or more. Without vLLM, add --use_vllm false.
model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
dtype: bfloat16
bf16: true
use_peft: true
lora_r: 32
lora_alpha: 64
lora_dropout: 0
lora_target_modules: all-linear

dataset_name: openai/gsm8k
dataset_config: main
test_split_size: 256  # to choose the checkpoint by, so that GSM8K's test split stays unseen
system_prompt: >-
  Begin your reply with <think>, reason step by step, and close with </think>.
  Then give the final answer in \boxed{}.
reward_funcs:
  - {name: correct, func: accuracy_reward}
  - {name: format, func: think_format_reward}
  - {name: tokens, func: completion_length}
reward_goals:
  format: {at_least: 0.95}
  tokens: {at_most: 200}

num_generations: 8
per_device_train_batch_size: 16
gradient_accumulation_steps: 16  # 32 prompts a step
max_prompt_length: 512
max_completion_length: 768
learning_rate: 1e-5
lr_scheduler_type: constant
max_steps: 300

use_vllm: true
vllm_mode: colocate
vllm_gpu_memory_utilization: 0.3
vllm_max_model_length: 1280

eval_on_start: true
eval_strategy: steps
eval_steps: 25
per_device_eval_batch_size: 32
num_generations_eval: 2
save_steps: 25
save_total_limit: 2
load_best_model_at_end: true

output_dir: outputs/reasoning
resume_from_checkpoint: true
logging_steps: 1
log_completions: true
num_completions_to_print: 0
