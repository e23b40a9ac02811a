# The experiment: a learned vector replaces each block's output at BOS.
extends = "baseline_doc_mask"
bos_override = True
