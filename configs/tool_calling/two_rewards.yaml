# The paper's tool-calling task, on RLLA-4K. This has not been run at full size.
#   accelerate launch --config_file configs/accelerate/zero2.yaml train.py --config configs/tool_calling/two_rewards.yaml
# Sized for 8 GPUs of 80 GB. For a 7B or 8B policy take zero3.yaml.
# This is GD²PO-SNR. docs/method.md has the flags for the Hard filter, GDPO and GRPO.
model_name_or_path: Qwen/Qwen2.5-3B-Instruct
dtype: float32  # master weights: at this learning rate, bfloat16 ones barely move
bf16: true

dataset_name: https://raw.githubusercontent.com/qiancheng0/ToolRL/main/dataset/rlla_4k/train.parquet
eval_datasets:
  rlla: https://raw.githubusercontent.com/qiancheng0/ToolRL/main/dataset/rlla_4k/test.parquet
reward_funcs:
  - {name: correctness, func: tool_correctness_reward}
  - {name: length, func: think_length_reward}

max_prompt_length: 2048
overlong_prompts: drop
max_completion_length: 1024
vllm_max_model_length: 3072
temperature: 1.0
num_train_epochs: 30

# 512 prompts a generation batch and 128 an optimizer step. TRL counts rollouts, of which a prompt has 4.
# On another number of GPUs, keep per_device_train_batch_size × gradient_accumulation_steps × GPUs at 512.
num_generations: 4
generation_batch_size: 2048
per_device_train_batch_size: 8
gradient_accumulation_steps: 8

learning_rate: 1e-6
lr_scheduler_type: constant
weight_decay: 0.01
max_grad_norm: 1.0
loss_type: dapo
beta: 0.0
epsilon: 0.2
delta: 3.0  # the dual clip

use_vllm: true
vllm_mode: colocate
vllm_enable_sleep_mode: true
vllm_importance_sampling_correction: false  # the paper's code has none

output_dir: outputs/tool_calling_two_rewards
resume_from_checkpoint: true
save_steps: 40
save_total_limit: 2
eval_strategy: steps
eval_steps: 40
logging_steps: 4  # once a generation batch
log_completions: true
num_completions_to_print: 0
report_to: wandb
