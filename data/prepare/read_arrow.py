"""Read the documents of a Parquet, Arrow or Feather file."""

from collections.abc import Iterator

from common.errors import UserError

from data.prepare.input_file import READ_SIZE, Document, InputFile, extract_texts, find_column


def read_arrow(file: InputFile, file_format: str, column: str) -> Iterator[Document]:
    import pyarrow.parquet

    with file.open() as stream:
        try:
            if file_format == "parquet":
                table = pyarrow.parquet.ParquetFile(stream, buffer_size=READ_SIZE, pre_buffer=False)
                column = find_column(table.schema_arrow.names, column, file.name)
                batches = table.iter_batches(256, columns=[column], use_threads=False)
            elif file.read_head().startswith(b"ARROW1"):  # the IPC file format, from pandas
                table = pyarrow.ipc.open_file(stream)
                column = find_column(table.schema.names, column, file.name)
                batches = map(table.get_batch, range(table.num_record_batches))
            else:  # the IPC streaming format, from `datasets`
                batches = pyarrow.ipc.open_stream(stream)
                column = find_column(batches.schema.names, column, file.name)
            texts = (text for batch in batches for text in batch[column].to_pylist())
            yield from extract_texts(texts, column, file.name)
        except (pyarrow.ArrowException, UnicodeDecodeError) as error:
            raise UserError(f"{file.name}: invalid {file_format}: {error}") from None
