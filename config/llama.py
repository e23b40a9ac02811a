# Overlay: Llama's block instead of GPT-2's. Each part is a config field, so that it can be ablated.
rope = True
rms_norm = True
swiglu = True
tied_head = False
