# The control for every mechanism: sequences begin with BOS, and attention stays within a document.
extends = "baseline"
doc_mask = True
