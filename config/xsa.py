# Exclusive self attention: heads do not output a token's own value (Zhai, arXiv 2603.09078).
extends = "baseline_doc_mask"
xsa = True
