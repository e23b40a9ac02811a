# An RMSNorm on each head's queries and keys, as in Qwen3.
extends = "baseline_doc_mask"
qk_norm = True
