# One added to the softmax's denominator (Miller, "Attention is off by one").
extends = "baseline_doc_mask"
slot = "softmax1"
