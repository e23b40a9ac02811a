# A norm on the attention's and the MLP's output, as in Gemma-2.
extends = "baseline_doc_mask"
sandwich_norm = True
