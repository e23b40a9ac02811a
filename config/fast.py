# Overlay: the same model, in fewer tokens. docs/performance.md has the measurement.
optimizer = "muon"
muon_lr = 0.01
learning_rate = 3.6e-3  # AdamW still trains the embeddings, norm weights and vectors
embedding_lr = 0.03  # a tied embedding takes the head's lower learning rate instead

schedule = "trapezoid"
warmup_iters = 0
cooldown = 0.5
min_lr = 0.0
max_iters = 15000  # half of the post's run; the learning rate reaches zero at max_iters
