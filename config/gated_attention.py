# A sigmoid gate on each head's output (Qiu et al., qiuzh20/gated_attention).
extends = "baseline_doc_mask"
gated_attention = True
