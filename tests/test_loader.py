import shutil
from collections import Counter

from common.errors import UserError

import numpy as np
import pytest

from config.schema import Config
from data import builtin_datasets, corpus
from data.corpus import open_corpus
from data.evaluation_set import load_evaluation_set
from data.loader import Loader
from tools.bench.inputs import write_token_files

BOS, T = 50256, 8
LENGTHS = [1, 3, T - 1, T, T + 1, 2 * T, 30]
# All tokens are distinct, so each identifies its document and offset.
DOCS = [list(range(100 * i, 100 * i + n)) for i, n in enumerate(LENGTHS)]
STREAM = [t for doc in DOCS for t in [BOS, *doc]]


def write_llmc_shard(path, tokens):
    header = np.array([20240520, 1, len(tokens)] + [0] * 253, "<i4")
    path.write_bytes(header.tobytes() + np.array(tokens, "<u2").tobytes())


def make_nanogpt_corpus(directory, tokens):
    directory.mkdir(exist_ok=True)
    for split in ("train", "val"):
        np.array(tokens, "<u2").tofile(directory / f"{split}.bin")
    return open_corpus(str(directory))


@pytest.fixture(params=["nanogpt", "fineweb"])
def dataset(request, tmp_path):
    if request.param == "nanogpt":
        return make_nanogpt_corpus(tmp_path, [*STREAM[1:], BOS])
    for i, part in enumerate(np.split(np.array(STREAM), np.cumsum([T - 1, T, T + 1, 0])), 1):
        write_llmc_shard(tmp_path / f"fineweb_train_{i:06}.bin", part)
    write_llmc_shard(tmp_path / "fineweb_val_000000.bin", STREAM)
    return open_corpus(str(tmp_path))


def make_config(batch_size, **overrides):
    defaults = {"block_size": T, "gradient_accumulation_steps": 1, "doc_mask": True}
    return Config(batch_size=batch_size, **defaults | overrides)


def load_leading_sequences(dataset, count, force_bos=True, block_size=T):
    return load_evaluation_set(dataset, count, block_size, force_bos, "leading").token_ids


def get_sequence_from(token):
    index = STREAM.index(token)
    return (BOS, *(STREAM * 2)[index : index + T])


@pytest.mark.parametrize("keep_tails", [True, False])
def test_epoch_contains_each_sequence_once(dataset, keep_tails):
    expected = Counter(
        get_sequence_from(t) for doc in DOCS for t in (doc[::T] if keep_tails else doc[:1])
    )
    loader = Loader(dataset.train, make_config(5, keep_tails=keep_tails))  # steps span epochs
    sequences = [tuple(sequence) for step in range(12) for sequence in loader[step].tolist()]
    epoch_size = len(expected)
    epochs = [sequences[i * epoch_size : (i + 1) * epoch_size] for i in range(3)]
    assert all(Counter(epoch) == expected for epoch in epochs) and epochs[0] != epochs[1]
    assert ({t for sequence in epochs[0] for t in sequence[1:]} == set(STREAM)) == keep_tails


@pytest.mark.parametrize("doc_mask", [True, False])
def test_batch_depends_only_on_seed_and_step(dataset, doc_mask):
    cfg = make_config(6, doc_mask=doc_mask)
    loader = Loader(dataset.train, cfg)
    global_batches = [loader[step] for step in range(8)]
    for world_size in (2, 3):
        local_batches = [
            Loader(dataset.train, cfg, rank, world_size)[7] for rank in range(world_size)
        ]
        assert np.array_equal(np.concatenate(local_batches), global_batches[7])
    assert np.array_equal(loader[2], global_batches[2])
    reseeded_loader = Loader(dataset.train, make_config(6, doc_mask=doc_mask, seed=1))
    assert not np.array_equal(reseeded_loader[2], global_batches[2])


def test_random_windows_reach_both_ends(tmp_path):
    train = make_nanogpt_corpus(tmp_path, range(T + 3)).train
    sequences = Loader(train, make_config(100, doc_mask=False))[0]
    assert set(map(tuple, sequences.tolist())) == {tuple(range(i, i + T + 1)) for i in range(3)}


def test_leading_sequences_begin_at_document_starts(dataset):
    expected = [list(get_sequence_from(doc[0])) for doc in DOCS]
    for force_bos in (True, False):
        assert load_leading_sequences(dataset, 100, force_bos).tolist() == expected
    assert load_leading_sequences(dataset, 2).tolist() == expected[:2]


def test_val_split_without_bos_uses_fixed_windows(tmp_path):
    dataset = make_nanogpt_corpus(tmp_path, range(3 * T))
    expected = [list(range(T + 1)), list(range(T, 2 * T + 1))]
    assert load_leading_sequences(dataset, 9, False).tolist() == expected
    assert load_leading_sequences(dataset, 9, True)[1].tolist() == [BOS, *range(T + 1, 2 * T + 1)]


def test_loader_rejects_split_shorter_than_one_sequence(tmp_path):
    train = make_nanogpt_corpus(tmp_path / "a", range(T + 1)).train
    assert Loader(train, make_config(1))[0].shape == (1, T + 1)
    for size in (T - 1, T):
        with pytest.raises(UserError, match=f"has {size} tokens, and one sequence needs 9"):
            Loader(make_nanogpt_corpus(tmp_path / str(size), range(size)).train, make_config(1))


def test_loader_supports_more_than_2_to_the_32_tokens(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(corpus, "SCAN_CHUNK_TOKENS", 2**24)
    make_nanogpt_corpus(tmp_path, STREAM)
    with (tmp_path / "train.bin").open("wb") as file:  # sparse
        file.seek(2 * (2**32 + 5))
        file.write(np.array(STREAM, "<u2").tobytes())
    for _ in ("scanned", "cached"):
        train = open_corpus(str(tmp_path)).train
        assert len(train) == 2**32 + 5 + len(STREAM) and train.document_starts[0] == 2**32 + 5
        sequences = Loader(train, make_config(len(DOCS), keep_tails=False))[0]
        assert get_sequence_from(600) in map(tuple, sequences.tolist())
    assert len(list((tmp_path / "cache").rglob("*.npy"))) == 1


def test_index_file_matches_scan_and_is_optional(english, tmp_path):
    copy = shutil.copytree(english, tmp_path / "copy")
    (copy / "train_000000.idx.npy").unlink()
    indexed, scanned = open_corpus(english), open_corpus(str(copy))
    assert np.array_equal(indexed.train.document_starts, scanned.train.document_starts)
    assert indexed.fingerprint == scanned.fingerprint


def test_invalid_dataset_error_names_cause(english, tmp_path):
    copy = shutil.copytree(english, tmp_path / "copy")
    shard = copy / "train_000000.bin"
    shard.write_bytes(shard.read_bytes()[:-2])
    with pytest.raises(UserError, match=r"train_000000\.bin is truncated"):
        open_corpus(str(copy))
    (copy / "manifest.json").write_text('{"format": 2}')
    with pytest.raises(UserError, match="format version 2"):
        open_corpus(str(copy))
    with pytest.raises(UserError, match="token id 60000, beyond the vocabulary"):
        Loader(make_nanogpt_corpus(tmp_path, [60000] * 20).train, make_config(1))[0]
    (tmp_path / "meta.pkl").touch()
    with pytest.raises(UserError, match="its own tokenizer"):
        open_corpus(str(tmp_path))


def test_missing_dataset_error_suggests_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=r"python -m data.prepare openwebtext`.*laptop overlay"):
        open_corpus("openwebtext")


def test_toy_task_copies_token_after_trigger():
    docs = builtin_datasets.generate_toy_documents(500, seed=1).reshape(500, 65)
    assert (docs[:, 0] == 64).all() and (docs[:, 1:] < 64).all() and (docs[:, 1] >= 3).all()
    is_trigger = docs[:, 1:-1] < 3
    assert 0.1 < is_trigger.mean() < 0.5 and (docs[:, 2:] == docs[:, :-2])[is_trigger].all()
    assert (docs[:, 2:] == docs[:, :-2])[~is_trigger].mean() < 0.5


def test_leading_sequences_cover_long_documents_up_to_count(tmp_path):
    tokens = [BOS, *range(20 * T), BOS, *range(1000, 1000 + 10 * T)]
    dataset = make_nanogpt_corpus(tmp_path, tokens)
    sequences = load_leading_sequences(dataset, 1000)
    assert set(sequences[:, 1:].ravel()) == set(tokens) - {BOS} and len(sequences) == 30
    subset = load_leading_sequences(dataset, 6)
    assert (subset[:, 0] == BOS).all() and subset[:2, 1].tolist() == [0, 1000]
    assert len({sequence[1] for sequence in subset}) == 6 and subset[-1, -1] == tokens[-1]


def test_web_text_leading_sequences_use_only_document_starts(tmp_path):
    """This matches the post, although a third of the tokens are in document continuations."""
    dataset = open_corpus(str(write_token_files(tmp_path / "web")))
    sequences = load_leading_sequences(dataset, 4800, block_size=1024)
    assert len(sequences) == len(dataset.val.document_starts)
