# Released GPT-2, with each override set to its block's output at BOS.
extends = "pretrained_baseline"
bos_override = True
