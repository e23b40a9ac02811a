# Does the outlier exist to damp the gradient through BOS's value (Chen et al., arXiv 2603.17771)?
extends = "baseline_doc_mask"
bos_value_detach = True
