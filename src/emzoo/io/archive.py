"""The container of a saved fit: an uncompressed zip of one JSON record and float64 `.npy` arrays."""

import io
import json
import math
import struct
import tokenize
import zipfile
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import DataError
from ..files import atomic_write

FilePath = str | PathLike[str]
FORMAT = "emzoo-fit"
VERSION = 2
RECORD = "fit.json"
MOST_EMPTY = 10_000
FLOAT = np.dtype("<f8")
# What zipfile, json and numpy's header parser raise on bytes that are not what they claim to be.
_UNREADABLE = (
    zipfile.BadZipFile,
    struct.error,
    tokenize.TokenError,
    EOFError,
    OSError,
    OverflowError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
)


def damaged(path: FilePath, cause: object) -> DataError:
    """The error for a file that cannot be read as a fit."""
    return DataError(
        f"{path} is damaged, or is not a fit saved by emzoo ({cause}). Restore it from a copy, or fit again."
    )


def write_archive(path: FilePath, record: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    """A zip of one JSON record and the arrays. It appears at `path` whole, or not at all."""
    text = json.dumps({"format": FORMAT, "version": VERSION, **record}, indent=1, allow_nan=False)
    with atomic_write(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        archive.writestr(zipfile.ZipInfo(RECORD), text)
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=array.nbytes > 2**30) as member:
                np.lib.format.write_array(member, np.array(array, FLOAT, order="C"), (1, 0), False)


def read_archive(path: FilePath) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The record and the arrays. Nothing is compressed, so the file's size bounds the memory they take."""
    try:
        file = Path(path).expanduser().open("rb")  # noqa: SIM115
    except OSError as error:
        raise DataError(f"{path}: {error.strerror}.") from None
    try:
        with file, zipfile.ZipFile(file) as archive:
            members = archive.infolist()
            if RECORD not in archive.namelist():
                raise ValueError(f"it has no {RECORD}")
            if any(each.compress_type != zipfile.ZIP_STORED for each in members):
                raise ValueError("it was compressed")
            if sum(max(each.file_size, each.compress_size) for each in members) > file.seek(0, io.SEEK_END):
                raise ValueError("it claims more bytes than it has")
            record = json.loads(archive.read(RECORD))
            _check_version(record, path)
            stored = [each for each in members if each.filename.endswith(".npy")]
            return record, {each.filename[:-4]: _array(archive.read(each)) for each in stored}
    except DataError:
        raise
    except _UNREADABLE as error:
        raise damaged(path, error) from None


def _check_version(record: Any, path: FilePath) -> None:
    if not isinstance(record, dict) or record.get("format") != FORMAT:
        raise ValueError("it names another format")
    version = record.get("version")
    if not isinstance(version, int) or version < 1:
        raise ValueError("it has no version")
    if version > VERSION:
        raise DataError(
            f"{path} was saved by a newer emzoo, in format {version}; this one reads up to format {VERSION}. "
            "Upgrade emzoo."
        )


def _array(content: bytes) -> np.ndarray:
    """`np.load` would allocate whatever the header claims; this takes only the bytes that are there."""
    stream = io.BytesIO(content)
    np.lib.format.read_magic(stream)
    shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(stream)
    if dtype != FLOAT or is_fortran:
        raise ValueError("an array is not float64 in C order")
    cells = np.frombuffer(content, FLOAT, offset=stream.tell())
    # An array with an empty axis could claim any length for the others.
    if math.prod(shape) != cells.size or math.prod(filter(None, shape)) > max(cells.size, MOST_EMPTY):
        raise ValueError("an array's shape does not match its size")
    return cells.reshape(shape).astype(np.float64)
