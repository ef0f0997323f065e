# Two sources, a pooled grader, a judge and goals. This has been run only with a tiny model, on a CPU.
#   pip install ".[judge,math,vllm]"
#   CUDA_VISIBLE_DEVICES=1 vllm serve Qwen/Qwen2.5-14B-Instruct --port 8000
#   CUDA_VISIBLE_DEVICES=0 gd2po train --config math_and_code
# The grader runs what the model writes, with your rights and NO SANDBOX. Train in a container that can be thrown away.
model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
dtype: bfloat16
bf16: true
use_peft: true
lora_r: 32
lora_alpha: 64
lora_dropout: 0
lora_target_modules: all-linear

datasets:
  - {path: openai/gsm8k, name: main, data_source: math, fraction: 0.75}
  - {path: google-research-datasets/mbpp, name: full, data_source: code, fraction: 0.25, preprocess: math_and_code.py:from_mbpp}
test_split_size: 128
system_prompt: Explain your solution. Put a final number in \boxed{}, and a program in one ```python block.

reward_funcs:
  - {name: correct, func: accuracy_reward, when: {data_source: [math]}}
  - {name: tests, func: math_and_code.py:passes, when: {data_source: [code]}, concurrency: 16, timeout: 20, on_error: missing}
  - {name: tokens, func: completion_length}
  - name: rubric
    judge: Qwen/Qwen2.5-14B-Instruct
    args:
      base_url: http://localhost:8000/v1
      criteria:
        clear: Could a student follow the explanation?
        honest: Does the reply claim no more than it has shown?
reward_goals:
  tokens: {at_most: 350}
  rubric_honest: {at_least: 0.8}
  rubric_clear: {weight: {0: 0, 100: 0.5}}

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

eval_strategy: steps
eval_steps: 25
per_device_eval_batch_size: 32
num_generations_eval: 2
save_steps: 25
save_total_limit: 2
load_best_model_at_end: true

output_dir: outputs/math_and_code
resume_from_checkpoint: true
logging_steps: 1
log_completions: true
num_completions_to_print: 0
