"""Training data: the tokenizer, token shards and batch loader. prepare/ builds shards from text."""
