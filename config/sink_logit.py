# A learned logit per head in the softmax's denominator, as in gpt-oss.
extends = "baseline_doc_mask"
slot = "sink_logit"
