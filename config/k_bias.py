# A learned key whose value is zero (Gu et al., arXiv 2410.10781).
extends = "baseline_doc_mask"
slot = "k_bias"
