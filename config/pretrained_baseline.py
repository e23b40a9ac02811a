# Released GPT-2, trained further under the document mask.
extends = "baseline_doc_mask"
init_from = "gpt2"
