# Is it enough to override the block that builds the outlier?
extends = "baseline_doc_mask"
override_blocks = 1
