# Overlay: the experiment on one CPU core, in minutes. docs/results.md has what it shows.
extends = ["llama", "fast"]
dataset = "stdlib"  # built in; prepare other text with --vocab_size=2048

n_layer = 6
n_head = 2
n_embd = 128
block_size = 128
batch_size = 8
gradient_accumulation_steps = 1
max_iters = 2400

# With `fast`'s values for the next three fields, a model this small forms hardly any sink.
muon_lr = 0.015
muon_weight_decay = 0.2
embedding_lr = 0.02
cooldown = 0.3

eval_interval = 200
val_rows = 256
probe_rows = 16
log_interval = 25
wandb_log = False
