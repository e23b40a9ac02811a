# The override's control: it stops the gradient at BOS as the override does, and supplies no vector.
extends = "baseline_doc_mask"
bos_detach = True
