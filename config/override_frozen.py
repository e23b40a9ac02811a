# Must the override's vectors be learned? Each is drawn from N(0, 1), and never trained.
extends = "baseline_doc_mask"
override_frozen = True
