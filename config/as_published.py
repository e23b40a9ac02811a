# Overlay: the post's own setup. Position ids continue across documents, and no sequence begins
# inside a document, so tokens past its first block_size are never trained on.
reset_positions = False
keep_tails = False
