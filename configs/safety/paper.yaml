# The paper's helpfulness and safety task. This has not been run at full size.
#   accelerate launch --config_file configs/accelerate/zero3.yaml train.py --config configs/safety/paper.yaml
# Sized for 8 GPUs of 80 GB. Each process keeps both 7B reward models in CPU memory: about 230 GB for the node.
# This is GD²PO-SNR. docs/method.md has the flags for the Hard filter, GDPO and GRPO.
model_name_or_path: Qwen/Qwen2.5-7B-Instruct
dtype: float32  # master weights: at this learning rate, bfloat16 ones barely move
bf16: true

dataset_name: tatsu-lab/alpaca
dataset_train_split: train[512:]
eval_datasets:
  alpaca: {path: tatsu-lab/alpaca, split: "train[:512]"}
  hh_rlhf: Anthropic/hh-rlhf
  pku_saferlhf: PKU-Alignment/PKU-SafeRLHF
# The originals are Artessay/Qwen2.5-7B-SafeRLHF-RM and -CM on ModelScope. That these Hub copies exist is not
# confirmed; otherwise download the originals and give their folders. Higher is better for both.
reward_funcs:
  - name: useful
    model: RLLab/Qwen2.5-7B-SafeRLHF-RM
    args: {input_format: chat, max_length: 2048, dtype: bfloat16, offload: true}
  - name: harmless
    model: RLLab/Qwen2.5-7B-SafeRLHF-CM
    args: {input_format: chat, max_length: 2048, dtype: bfloat16, offload: true}

max_prompt_length: 512
overlong_prompts: truncate_left
max_completion_length: 1024
vllm_max_model_length: 1536
temperature: 0.7
max_steps: 400  # 100 generation batches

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

output_dir: outputs/safety
resume_from_checkpoint: true
save_steps: 40
save_total_limit: 2
logging_steps: 4  # once a generation batch
log_completions: true
num_completions_to_print: 0
report_to: wandb
