# Overlay: a short fine-tune of a grafted GPT-2, whose BOS neurons are pruned. An arm without the
# override drops the graft's vectors, and has to build its sink again.
init_from = "out/gpt2-graft"  # from `python -m tools.graft gpt2`
drop_mechanisms = True

block_size = 64
batch_size = 4
gradient_accumulation_steps = 1
max_iters = 120

learning_rate = 1e-4
embedding_lr = 0.0
decay_lr = False

eval_interval = 30
val_rows = 32
log_interval = 10
always_save_checkpoint = False
wandb_log = False
compile = False  # compiling would take about as long as it saves
