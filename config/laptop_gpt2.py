# Overlay: `laptop`'s experiment on GPT-2's own block, which needs more steps to form a sink.
extends = "laptop"

rope = False
rms_norm = False
swiglu = False
tied_head = True
bias = True  # without biases, hardly any sink forms this early

max_iters = 6000
muon_lr = 0.01
muon_weight_decay = 0.05
eval_interval = 500
