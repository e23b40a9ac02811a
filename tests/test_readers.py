"""Every supported format and common variant of an input file gives the same tokens."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import tarfile
import zipfile

from common.errors import UserError

import datasets
import numpy as np
import pyarrow as pa
import pytest
from prepare_helpers import (
    DOCS,
    encode_documents,
    prepare_tokens,
    read_documents,
    read_tokens,
    run_prepare,
    to_csv,
    to_jsonl,
    to_parquet,
    to_windows_text,
    write_files,
)

from data.corpus import open_corpus
from data.prepare import input_file


def to_tar(members):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def to_zip(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


RECORDS = [{"id": i, "text": d} for i, d in enumerate(DOCS)]
DATA_FRAME = datasets.Dataset.from_list(RECORDS).to_pandas()


def make_feather():
    DATA_FRAME.to_feather(buffer := io.BytesIO())
    return buffer.getvalue()


TEXT_FILES = {f"0{i}-5f3a.txt": d.encode() for i, d in enumerate(DOCS)}
TAR_BYTES = to_tar(TEXT_FILES)
VARIANTS = {
    "clean.jsonl": to_jsonl(DOCS),
    "windows.jsonl": to_windows_text(b"\n" + to_jsonl(DOCS, "Text") + b"\n \n"),
    "données é.JSONL.GZ": gzip.compress(to_jsonl(DOCS)),
    "a.jsonl.bz2": bz2.compress(to_jsonl(DOCS)),
    "a.jsonl.xz": lzma.compress(to_jsonl(DOCS)),
    "a.jsonl.zst": pa.compress(to_jsonl(DOCS), "zstd", asbytes=True),
    "lines.json": to_jsonl(DOCS),
    "handwritten.json": ("[" + ",\n".join(json.dumps({"text": d}) for d in DOCS) + "]").encode(),
    "strings.json": json.dumps(DOCS).encode(),
    "indented.json": to_windows_text(json.dumps([{"text": d} for d in DOCS], indent=2).encode()),
    "clean.csv": to_csv(),
    "excel.CSV": to_windows_text(b"\n" + to_csv("Text", delimiter=";") + b";\n\n"),
    "a.tsv.gz": gzip.compress(to_csv(delimiter="\t")),
    "a.parquet": to_parquet([*DOCS, None, ""], "Text"),
    "title.csv": b"My texts,\n,\n" + to_csv(),
    "notes.csv": b"# Exported: today, at noon\nSource;here\n\n" + to_csv(),
    "sep.csv": b"sep=,\n" + to_csv(),
    "pipes.csv": b"sep=|\n" + to_csv(delimiter="|"),
    "spaced.csv": re.sub(rb"(?m)^(id|\d),", rb"\1, ", to_csv()),
    "one_column.csv": DATA_FRAME[["text"]].to_csv(index=False).encode(),
    "all_quoted.tsv": to_csv(delimiter="\t", quoting=csv.QUOTE_ALL),
    "data.json": json.dumps({"version": 1, "data": RECORDS}).encode(),
    "articles.json": json.dumps({"tags": ["a"], "articles": RECORDS}, indent=1).encode(),
    "columns.json": json.dumps({"text": DOCS}).encode(),
    "pandas.json": DATA_FRAME.to_json().encode(),
    **{f"{x}.json": DATA_FRAME.to_json(orient=x).encode() for x in ("index", "split", "table")},
    "nan.jsonl": to_jsonl([float("nan"), *DOCS]),
    "urlsf_subset00-1_data.xz": lzma.compress(TAR_BYTES),
    "urlsf_subset00-1_data": TAR_BYTES,
    "openwebtext.tar": to_tar({"openwebtext/urlsf_subset00-1_data.xz": lzma.compress(TAR_BYTES)}),
    "a.tgz": gzip.compress(to_tar({"./README.md": b"about", "./a.parquet": to_parquet(DOCS)})),
    "a.tar.zst": pa.compress(to_tar({"a.tsv": to_csv(delimiter="\t")}), "zstd", asbytes=True),
    "a.zip": to_zip(
        {"__MACOSX/._a.txt": b"\0\5", "a.png": b"x"} | dict(reversed(TEXT_FILES.items()))
    ),
    "a.txz": lzma.compress(TAR_BYTES),
    "a.tbz2": bz2.compress(TAR_BYTES),
    "a.jsonl.zstd": pa.compress(to_jsonl(DOCS), "zstd", asbytes=True),
    "pandas.arrow": make_feather(),
    "pandas.feather": make_feather(),
    "wiki.train.raw": "===".join(DOCS).encode(),
    "a.txt": to_windows_text("\n===\n".join([*DOCS, ""]).encode()),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_file_variant_gives_expected_tokens(tmp_path, name):
    actual = prepare_tokens(tmp_path, name, VARIANTS[name], "--separator====")
    assert actual == encode_documents(*DOCS)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", to_jsonl(DOCS) + b'{"text": "cut', "a.jsonl, line 4, column 10: invalid JSON"),
        ("a.jsonl", to_jsonl(DOCS, "body"), r"line 1: no column 'text' among \['id', 'body'\]"),
        ("a.jsonl", to_jsonl(["fine", 7]), "line 2: 'text' must be text, but has type int"),
        ("a.json", b'[\n"a",\n"b" "c"]', "a.json, line 3"),
        (
            "a.txt",
            b"fine\n" * 300_000 + "café".encode("cp1252"),
            r"line 2\d{5} or later: not UTF-8",
        ),
        ("a.txt", "text".encode("utf-16"), r"a.txt: not UTF-8 text \(NUL in the first 128 bytes"),
        ("a.txt", b"a\0 b", r"not UTF-8 text \(NUL in the first 128 bytes"),
        ("a.csv", b"id,text\n1,a\n2,b,c\n", "a.csv, line 3: invalid CSV: 3 fields"),
        ("a.csv", b'id,text\n1,"never closed\n2,b\n', "invalid CSV"),
        ("a.csv", to_csv("body"), "no column 'text'"),
        ("a.parquet", to_parquet(DOCS, "body"), "no column 'text'"),
        ("a.parquet", to_parquet(DOCS)[:-9], "invalid parquet"),
        ("a.jsonl.gz", gzip.compress(to_jsonl(DOCS))[:-9], "cannot read .*a.jsonl.gz"),
        ("a.docx", b"PK\x03\x04\x14\0\0\0\x08\0", "a.docx: not UTF-8 text"),
        ("a.txt", "some text".encode("utf-16-le"), "not UTF-8 text.*--encoding"),
        ("a.txt", "\nдля жизни\n".encode("utf-16-be"), "not UTF-8 text.*--encoding"),
        ("a.csv", to_csv().decode().encode("utf-16-le"), "not UTF-8 text.*--encoding"),
        ("a.csv", b"id,kind\n1,text\n2,image\n", r"no column 'text' among \['id', 'kind'\]"),
        ("a.tsv", b'id\ttext\n1\t"Yes."\n2\tNo.\n', "--quoted=true to remove"),
        ("a.tsv", b'id\ttext\n1\t"a ""b"" c"\n2\t"cut', "line 3: invalid CSV.*--quoted=false"),
        ("a.json", json.dumps({"train": RECORDS, "test": RECORDS}).encode(), "no column 'text'"),
        ("a.jsonl", to_jsonl([DOCS]), "'text' must be text, but has type list"),
        ("a.csv", b"```csv\ntext\none\n```\n", "code fence"),
        ("a.json", b'// mine\n["a"]', "invalid JSON at '// mine'"),
        ("a.bak", to_jsonl(DOCS), "may be JSON; pass --format"),
        ("a.zip", to_zip(TEXT_FILES)[:-9], "cannot read .*a.zip"),
        ("a.tar", to_tar({"a.txt": b"word " * 400})[:1500], "cannot read .*a.tar"),
        ("a.tar", TAR_BYTES[:2048] + b"bad" + TAR_BYTES[2051:], "corrupt or truncated at byte"),
        ("a.tar", TAR_BYTES[:2048] + bytes(512) + TAR_BYTES[2560:], "corrupt or truncated"),
        ("a.tar", TAR_BYTES[:2048], "corrupt or truncated"),
        ("a.zip", to_zip({"in/b.jsonl": b"{"}), "a.zip/in/b.jsonl, line 1"),
        ("a.zip", to_zip({"test.txt": b"a", "train.txt": b"b"}), "contains a training split and"),
        ("a.jsonl", to_jsonl(["", None]), "has no text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_error_names_location_and_cause(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        prepare_tokens(tmp_path, name, content)
    assert prepare_tokens(tmp_path, "valid.jsonl", to_jsonl(DOCS))


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
def test_reader_rejects_record_over_length_limit(tmp_path, monkeypatch, name):
    monkeypatch.setattr(input_file, "MAX_RECORD_LENGTH", 2**21)
    with pytest.raises(UserError, match=f"{name}.*over the limit"):
        prepare_tokens(tmp_path, name, to_jsonl(["x" * 2**22]))


@pytest.mark.parametrize("read_size", [1, 3, 100])
def test_text_reader_strips_surrounding_blank_lines(tmp_path, monkeypatch, read_size):
    monkeypatch.setattr(input_file, "READ_SIZE", read_size)
    content = to_windows_text(b"\n\none\n\n\n\ntwo\n\n\n")
    assert prepare_tokens(tmp_path, "a.txt", content) == encode_documents("one\n\n\n\ntwo")


@pytest.mark.parametrize("suffix", ["", "\n", "\n  \n\n"])
def test_text_reader_ignores_trailing_whitespace(tmp_path, suffix):
    content = f" \n  one\ntwo{suffix}".encode()
    assert prepare_tokens(tmp_path, "a.txt", content) == encode_documents("  one\ntwo")


@pytest.mark.parametrize(
    ("name", "lines", "flags"),
    [
        ("a.tsv", ['"It opens', "two", "three", 'and closes."', "five"], []),
        ("a.tsv", ['"Hello," said the cook.', '"Yes."'], []),
        ("a.tsv", ['"Yes."', "No."], ["--quoted=false"]),
        ("a.csv", ["One, two, three", "four; five\tsix"], []),
        ("a.csv", ['"Hello," said the cook.', "One, two"], []),
    ],
)
def test_csv_reader_keeps_literal_quotes_and_commas(tmp_path, name, lines, flags):
    rows = [f"{i}\t{line}" if name == "a.tsv" else line for i, line in enumerate(["text", *lines])]
    actual = prepare_tokens(tmp_path, name, "\n".join(rows).encode(), *flags)
    assert actual == encode_documents(*lines)


@pytest.mark.parametrize(
    ("content", "flags", "expected"),
    [(b'1\t"Yes."\n', ["--quoted=true"], "Yes."), (b'1\t"two\nlines"\n', [], "two\nlines")],
)
def test_tsv_reader_removes_enclosing_quotes(tmp_path, content, flags, expected):
    actual = prepare_tokens(tmp_path, "a.tsv", b"id\ttext\n" + content, *flags)
    assert actual == encode_documents(expected)


@pytest.mark.parametrize("read_size", [1, 5, 14, 1000])
def test_text_reader_splits_documents_at_end_of_text(tmp_path, monkeypatch, read_size):
    monkeypatch.setattr(input_file, "READ_SIZE", read_size)
    text = "#\nOne.\n#\n\nIt has # in it.#\nThree.\n#Four.\n#".replace("#", "<|endoftext|>")
    expected = encode_documents("One.", "It has <|endoftext|> in it.", "Three.", "Four.")
    assert prepare_tokens(tmp_path, "a.txt", to_windows_text(text.encode())) == expected


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "utf-16-be"])
def test_non_utf8_file_requires_encoding_flag(tmp_path, encoding):
    contents = {"a.csv": "id;text\r\n1;café €5\r\n", "b.txt": "naïve"}
    write_files(tmp_path, {name: text.encode(encoding) for name, text in contents.items()})
    args = tmp_path / "out", tmp_path / "a.csv", f"--val={tmp_path}/b.txt"
    with pytest.raises(UserError, match="--encoding"):
        run_prepare(*args)
    with pytest.raises(UserError, match="unknown --encoding"):
        run_prepare(*args, "--encoding=excel")
    dataset = run_prepare(*args, f"--encoding={encoding}")
    assert read_tokens(dataset) == encode_documents("café €5")
    assert read_tokens(dataset, "val") == encode_documents("naïve")


def test_format_flag_reads_excel_txt_file_as_tsv(tmp_path):
    content = to_windows_text(to_csv(delimiter="\t"))
    write_files(tmp_path, {"sheet.txt": content, "val.jsonl": to_jsonl(["held out"])})
    flags = "--format=tsv", f"--val={tmp_path}/val.jsonl"
    assert read_documents(run_prepare(tmp_path / "out", tmp_path / "sheet.txt", *flags)) == DOCS


def test_prepare_reads_zipped_save_to_disk_directory(tmp_path):
    datasets.Dataset.from_list(RECORDS).save_to_disk(directory := tmp_path / "saved")
    datasets.load_from_disk(directory).map(lambda row: {"text": "in the cache"})
    members = {f"saved/{path.name}": path.read_bytes() for path in directory.iterdir()}
    assert prepare_tokens(tmp_path, "saved.zip", to_zip(members)) == encode_documents(*DOCS)


def test_nul_after_checked_prefix_is_text(tmp_path):
    text = "a" * input_file.NUL_CHECK_BYTES + "\0 b"
    assert prepare_tokens(tmp_path, "a.txt", text.encode()) == encode_documents(text)


@pytest.mark.parametrize(
    ("contents", "flags"),
    [
        ({"a.jsonl": to_jsonl(DOCS), "metadata.json": '{"rows": 3}', "LICENSE.txt": "MIT"}, []),
        ({"urlsf_subset00-1_data.xz": lzma.compress(TAR_BYTES), "a.png": b"\x89PNG"}, []),
        ({"urlsf_subset00-1_data": TAR_BYTES}, []),
        ({"part.000": to_jsonl(DOCS)}, ["--format=jsonl"]),
    ],
)
def test_prepare_reads_only_data_files_in_directory(tmp_path, contents, flags):
    write_files(tmp_path / "in", contents)
    val_path = write_files(tmp_path, {"val.jsonl": to_jsonl(["held out"])}) / "val.jsonl"
    run_prepare(tmp_path / "out", tmp_path / "in", f"--val={val_path}", *flags)
    assert read_tokens(tmp_path / "out") == encode_documents(*DOCS)


def test_prepare_reads_splits_of_save_to_disk_directory(tmp_path):
    splits = {"train": DOCS, "validation": ["held out"], "test": ["never seen"]}
    dataset_dict = datasets.DatasetDict(
        {split: datasets.Dataset.from_dict({"text": docs}) for split, docs in splits.items()}
    )
    dataset_dict.save_to_disk(directory := tmp_path / "saved")
    datasets.load_from_disk(directory).map(lambda row: {"text": "in the cache"})
    assert list(directory.glob("train/cache-*.arrow"))
    dataset = run_prepare(tmp_path / "0", directory)
    assert (read_documents(dataset), read_documents(dataset, "val")) == (DOCS, ["held out"])
    val_flag = f"--val={directory}/validation"
    dataset = run_prepare(tmp_path / "1", f"--hf_dataset={directory}/train", val_flag)
    assert read_documents(dataset) == DOCS
    dataset = run_prepare(tmp_path / "2", f"--hf_dataset={directory}", "--hf_split=test", val_flag)
    assert read_documents(dataset) == ["never seen"]


@pytest.mark.parametrize("dtype", ["<u4", "<i8"])
def test_corpus_rejects_32_and_64_bit_tokens(tmp_path, texts, dtype):
    for split in ("train", "val"):
        np.array(encode_documents(texts[0]), dtype).tofile(tmp_path / f"{split}.bin")
    with pytest.raises(UserError, match=r"train\.bin contains 32- or 64-bit tokens"):
        open_corpus(str(tmp_path))


def test_file_of_zeros_is_rejected_for_its_vocabulary_and_not_its_width(tmp_path):
    for split in ("train", "val"):
        with (tmp_path / f"{split}.bin").open("wb") as file:
            file.truncate(2**20)
    with pytest.raises(UserError, match="not made with GPT-2's tokenizer"):
        open_corpus(str(tmp_path))
