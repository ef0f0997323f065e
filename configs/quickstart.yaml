# Teaches a 135M model to call tools, on a CPU, in a few minutes: gd2po train --config quickstart
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dtype: bfloat16
bf16: true
use_peft: true
lora_r: 16
lora_alpha: 32
lora_dropout: 0
lora_target_modules: [q_proj, v_proj, down_proj]

dataset_name: builtin:tool_calls
# The length reward pays for a longer thought, whether or not the call after it is right or gets cut off.
reward_funcs:
  - {name: correctness, func: tool_correctness_reward}
  - {name: format, func: tool_format_reward}
  - {name: length, func: think_length_reward, args: {target_words: 20}}
reward_weights: [1, 0.5, 0.25]

num_generations: 4
per_device_train_batch_size: 16  # rollouts: 4 prompts a step
max_completion_length: 64
temperature: 0.8
learning_rate: 1e-3
lr_scheduler_type: linear
max_steps: 15
activation_checkpointing: false

eval_on_start: true
eval_strategy: steps
eval_steps: 1000  # so only at the start and at the end
max_eval_samples: 32
per_device_eval_batch_size: 32
num_generations_eval: 1

output_dir: outputs/quickstart
logging_steps: 1
log_completions: true  # for gd2po diagnose
num_completions_to_print: 0
save_strategy: "no"
