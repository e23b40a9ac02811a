"""Workers for tokenization and data loading."""

import os
import time
from pathlib import Path

from common.hardware import count_usable_cores

from tools.bench.workers import Result


def tokenize_with_datasets(files: list[str], output_directory: str) -> Result:
    """Prepare `files` as nanoGPT does: load into Arrow, split, map tiktoken, write in chunks."""
    os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
    import datasets
    import numpy as np
    import tiktoken
    from tiktoken_ext.openai_public import r50k_pat_str

    from data.tokenizer import GPT2, load_gpt2_merge_ranks

    encoding = tiktoken.Encoding(
        "reference",
        pat_str=r50k_pat_str,
        mergeable_ranks=load_gpt2_merge_ranks(),
        special_tokens={},
    )
    dataset = datasets.load_dataset("json", data_files=files, cache_dir=output_directory)["train"]

    def tokenize_example(example: dict[str, str]) -> Result:
        token_ids = [*encoding.encode_ordinary(example["text"]), GPT2.bos]
        return {"ids": token_ids, "count": len(token_ids)}

    splits = dataset.train_test_split(test_size=0.0005, seed=0)
    tokenized = splits.map(tokenize_example, remove_columns="text", num_proc=count_usable_cores())
    for name, split in tokenized.items():
        path = Path(output_directory, f"{name}.bin")
        output = np.memmap(path, np.uint16, "w+", shape=sum(split["count"]))
        chunk_count, offset = min(1024, len(split)), 0
        for i in range(chunk_count):
            token_ids = np.concatenate(split.shard(chunk_count, i).with_format("numpy")["ids"])
            output[offset : offset + len(token_ids)] = token_ids
            offset += len(token_ids)
        output.flush()
    return {}


def time_loader(dataset: str) -> Result:
    """Time the first batch of `dataset`, including imports, and then the next 40 batches."""
    start_time = time.perf_counter()
    from config.parse import parse_config
    from data.corpus import open_corpus
    from data.loader import Loader

    corpus = open_corpus(dataset)
    assert corpus.fingerprint  # training also computes it before the first batch
    loader = Loader(corpus.train, parse_config(["bos_override"]))
    loader[0]
    first_batch_time = time.perf_counter()
    token_count = sum(loader[step].size for step in range(1, 41))
    return {
        "first_batch_sec": first_batch_time - start_time,
        "tokens_per_sec": token_count / (time.perf_counter() - first_batch_time),
    }
