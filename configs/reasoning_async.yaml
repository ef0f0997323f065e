# reasoning.yaml on two GPUs, one of which generates while the other trains. This has not been run on a GPU.
#   pip install ".[math,async]"
#   CUDA_VISIBLE_DEVICES=0 VLLM_SERVER_DEV_MODE=1 VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 \
#     vllm serve Qwen/Qwen2.5-1.5B-Instruct --host 127.0.0.1 --port 8000 --logprobs-mode processed_logprobs \
#     --max-model-len 1280 --enable-lora --max-lora-rank 32 --max-loras 6
#   CUDA_VISIBLE_DEVICES=1 gd2po train --config reasoning_async
trainer: async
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
test_split_size: 256  # for gd2po eval rewards, so that GSM8K's test split stays unseen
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
token_budget: 16384
gradient_accumulation_steps: 4  # about 32 prompts a step
window_groups: 32
max_prompt_length: 512
max_completion_length: 768
learning_rate: 1e-5
max_steps: 300

vllm_server_base_url: http://127.0.0.1:8000
max_staleness: 4

save_steps: 25
output_dir: outputs/reasoning_async
resume_from_checkpoint: true
logging_steps: 1
log_completions: true
