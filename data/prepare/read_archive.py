"""Extract the members of a tar or zip archive."""

import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePath
from typing import IO, Any

from common.errors import UserError

from data.prepare.input_file import READ_SIZE, InputFile


def extract_members(archive: InputFile, file_format: str) -> Iterator[InputFile]:
    """Yield each non-hidden member as a temporary file, since some readers seek or read twice."""
    iter_members = iter_tar_members if file_format == "tar" else iter_zip_members
    with archive.open() as stream, tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "member")
        try:
            for name, content in iter_members(stream):
                if any(part.startswith(".") and part != ".." for part in PurePath(name).parts):
                    continue
                with path.open("wb") as copy:
                    shutil.copyfileobj(content, copy)
                yield replace(archive, path=path, name=f"{archive.name}/{name}")
                path.unlink()
        except RuntimeError as error:  # an encrypted zip, or an unsupported compression method
            raise UserError(f"cannot read {archive.name}: {error}; extract it first") from None


class StrictTarInfo(tarfile.TarInfo):
    """A TarInfo that rejects a bad or missing header, which tarfile treats as end of archive."""

    @classmethod
    def fromtarfile(cls, tar: Any) -> Any:
        try:
            return super().fromtarfile(tar)
        except tarfile.HeaderError as error:
            # A valid end-of-archive marker is a block of zeros followed only by zeros.
            remainder = iter(lambda: tar.fileobj.read(READ_SIZE), b"")
            if type(error).__name__ == "EOFHeaderError" and not any(map(any, remainder)):
                raise
            raise tarfile.ReadError(f"it is corrupt or truncated at byte {tar.offset:,}") from None


def iter_tar_members(stream: Any) -> Iterator[tuple[str, IO[bytes]]]:
    with tarfile.open(fileobj=stream, mode="r|", tarinfo=StrictTarInfo) as tar:
        while member := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]  # otherwise it caches every header
            if member.isfile() and (content := tar.extractfile(member)):
                yield member.name, content


def iter_zip_members(stream: Any) -> Iterator[tuple[str, IO[bytes]]]:
    with zipfile.ZipFile(stream) as archive:
        for member in sorted(archive.infolist(), key=lambda member: PurePath(member.filename)):
            if not member.is_dir():
                with archive.open(member) as content:
                    yield member.filename, content
