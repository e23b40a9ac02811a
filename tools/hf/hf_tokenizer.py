"""The tokenizer that goes with hf_wrapper.py's model. A native export includes this file."""

from typing import Any

from transformers import GPT2Tokenizer


class BosOverrideTokenizer(GPT2Tokenizer):
    """Adds no BOS, because the model inserts its own. lm-eval would score a second as text."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.add_bos_token = False  # type: ignore[misc]
