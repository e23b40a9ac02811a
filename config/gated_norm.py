# GatedNorm: a sigmoid gate of rank 16 after each norm (arXiv 2601.22966).
extends = "baseline_doc_mask"
gated_norm = True
