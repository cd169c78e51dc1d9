# python -m halfstep.run trl sft --config examples/sft.yaml --dataset_name DATA --output_dir OUT
model_name_or_path: distilbert/distilgpt2

# These lines bring in halfstep: bfloat16 weights, whose float32 masters the optimizer keeps.
dtype: bfloat16
optim: halfstep_adamw
optim_args: accumulate_in_fp32=true

learning_rate: 1.0e-4
max_steps: 20
max_length: 64
per_device_train_batch_size: 1
gradient_accumulation_steps: 2
logging_steps: 5
save_steps: 10
report_to: none
