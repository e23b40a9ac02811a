# Overlay: about an hour of one H100, with the settings that form a sink early (Gu et al., arXiv
# 2410.10781): a high learning rate, strong weight decay and long sequences. Name it last.
dataset = "pilot"  # docs/gpu.md has the command that prepares it
block_size = 2048
batch_size = 12
gradient_accumulation_steps = 10  # 245,760 tokens per step
max_iters = 6500  # 1.6B tokens

learning_rate = 2e-3
weight_decay = 0.5
embedding_lr = 6e-3  # an untied embedding then decays as fast as under `fast` alone
muon_weight_decay = 0.1  # with `fast`'s muon_lr, the same decay per step as AdamW's

schedule = "trapezoid"
warmup_iters = 300
cooldown = 0.2
min_lr = 0.0

eval_interval = 250
val_rows = 480
