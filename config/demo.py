# Overlay: about the least computation that shows the sink and the outlier. `make demo` runs it.
extends = "laptop"

n_layer = 4  # with three blocks, hardly any sink remains at the end
batch_size = 4
max_iters = 1600
muon_weight_decay = 0.3
cooldown = 0.15

val_rows = 64
