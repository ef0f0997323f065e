# Gets better at sums, while no source gets worse and hardly any answer is very long.
# This has been run only with a tiny model, on a CPU.
#   pip install ".[math,vllm]"
#   gd2po diagnose --config mixture --output_dir report
#   gd2po train --config mixture
model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
dtype: bfloat16
bf16: true
use_peft: true
lora_r: 32
lora_alpha: 64
lora_dropout: 0
lora_target_modules: all-linear

datasets:
  - {path: openai/gsm8k, name: main, data_source: sums, fraction: 0.6}
  - {path: allenai/ai2_arc, name: ARC-Easy, data_source: science, fraction: 0.2, preprocess: mixture.py:from_multiple_choice}
  - {path: tau/commonsense_qa, data_source: common sense, fraction: 0.2, preprocess: mixture.py:from_multiple_choice}
test_split_size: 2500  # about 500 prompts of each smaller source
system_prompt: Think step by step, and put the final number in \boxed{}.

reward_funcs:
  - {name: sums, func: accuracy_reward, when: {data_source: [sums]}}
  - {name: correct, func: accuracy_reward}
  - {name: tokens, func: completion_length}
reward_goals:  # sums has no bound, so it is maximized
  correct: {at_least: start - 0.02, per: data_source}
  tokens: {at_most: 400, share: 0.98}
require_goals: true

num_generations: 8
per_device_train_batch_size: 16
gradient_accumulation_steps: 16  # 32 prompts a step
max_prompt_length: 512
max_completion_length: 768
learning_rate: 1e-5
max_steps: 300

use_vllm: true
vllm_mode: colocate
vllm_gpu_memory_utilization: 0.3
vllm_max_model_length: 1280

eval_strategy: steps
eval_steps: 100
per_device_eval_batch_size: 64
num_generations_eval: 4
save_steps: 25
save_total_limit: 2

output_dir: outputs/mixture
resume_from_checkpoint: true
logging_steps: 1
log_completions: true
num_completions_to_print: 0
