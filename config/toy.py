# Overlay: Bigram-Backcopy, built in, on which a tiny model forms a sink within a minute on a CPU.
dataset = "toy"
n_layer = 3
n_head = 1
n_embd = 64
block_size = 64
batch_size = 32
gradient_accumulation_steps = 1

learning_rate = 3e-3
warmup_iters = 100  # the cosine is far longer than the run, so the LR then stays nearly constant
max_iters = 2000

eval_interval = 100
eval_iters = 16
probe_rows = 32
log_interval = 50
wandb_log = False

device = "cpu"
dtype = "float32"
compile = False  # compiling would take as long as the run
