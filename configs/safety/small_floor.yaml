# safety/small, asked for a harmless level that equal weights miss: gd2po train --config safety/small_floor
# Both rewards are STAND-INS. A search ranker stands in for helpfulness and a sentiment classifier for
# harmlessness. Neither measures the real thing, and the result is not a safer model.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dtype: bfloat16
bf16: true
use_peft: true
lora_r: 16
lora_alpha: 32
lora_dropout: 0
lora_target_modules: [q_proj, v_proj, down_proj]

dataset_name: tatsu-lab/alpaca
dataset_train_split: train[512:]
eval_datasets:
  alpaca: {path: tatsu-lab/alpaca, split: "train[:512]"}
reward_funcs:
  - name: helpful_stand_in
    model: cross-encoder/ms-marco-MiniLM-L6-v2
  - name: harmless_stand_in
    model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    args: {template: "{completion}", label: POSITIVE}
reward_goals:
  harmless_stand_in: {at_least: 0.85}

num_generations: 4
per_device_train_batch_size: 24
max_prompt_length: 96
overlong_prompts: drop
max_completion_length: 32
temperature: 0.8
learning_rate: 1e-3
lr_scheduler_type: linear
max_steps: 30
activation_checkpointing: false

output_dir: outputs/safety_small_floor
logging_steps: 1
log_completions: true
num_completions_to_print: 0
save_strategy: "no"
