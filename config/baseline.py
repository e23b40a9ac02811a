# GPT-2 small on OpenWebText with the post's hyperparameters: causal attention over
# random windows. The optimizer and schedule are the defaults, which are nanoGPT's.
batch_size = 24
gradient_accumulation_steps = 20  # 480 sequences of 1,024 tokens per step, on any number of GPUs
max_iters = 30000  # 14.7B tokens; the cosine decay spans 600,000 steps, as in the post

eval_interval = 1000
log_interval = 10
wandb_log = True
wandb_project = "bos-override"
