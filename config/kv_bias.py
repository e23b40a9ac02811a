# A learned key and value that every query can attend to (Sun et al., arXiv 2402.17762).
extends = "baseline_doc_mask"
slot = "kv_bias"
