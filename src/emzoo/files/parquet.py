"""A table from a Parquet file, or from a folder of parts."""

import re
from pathlib import Path
from urllib.parse import unquote

import pandas as pd
import pyarrow
import pyarrow.dataset
import pyarrow.parquet

from ..errors import DataError

HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
# pandas cannot compute on Arrow's views.
PLAIN_TYPES = {pyarrow.string_view(): pyarrow.large_string(), pyarrow.binary_view(): pyarrow.large_binary()}


def read_parquet(path: Path) -> pd.DataFrame:
    """The rows of a file, or of all the parts below a folder, with part 2 before part 10."""
    try:
        files = pyarrow.dataset.dataset(path).files if path.is_dir() else [str(path)]
        if not files:
            raise DataError("The folder holds no Parquet files.")
        parts = [_read_part(Path(file), path) for file in sorted(files, key=_natural_order)]
        stored = pyarrow.concat_tables(parts, promote_options="permissive")
    except pyarrow.ArrowException as error:
        raise DataError(f"This is not a readable Parquet file or folder ({error}).") from error
    # Arrow's own types keep large integers exact beside missing cells.
    frame = stored.to_pandas(
        types_mapper=lambda kind: None if pyarrow.types.is_dictionary(kind) else pd.ArrowDtype(kind),
        ignore_metadata=True,
    )
    # Parquet stores categories that are numbers as plain numbers; only pandas's own record tells.
    described = (parts[0].schema.pandas_metadata or {}).get("columns", [])
    categorical = {each["name"] for each in described if each["pandas_type"] == "categorical"}
    return frame.astype({name: "category" for name in frame if name in categorical})


def _natural_order(name: str) -> list[str | int]:
    return [int(piece) if at % 2 else piece for at, piece in enumerate(re.split(r"([0-9]+)", name))]


def _read_part(file: Path, root: Path) -> pyarrow.Table:
    """One part, with a column of text for each folder named as site=007."""
    with pyarrow.parquet.ParquetFile(file) as source:
        part = source.read()
    for at, field in enumerate(part.schema):
        if field.type in PLAIN_TYPES:
            part = part.set_column(at, field.name, part.column(at).cast(PLAIN_TYPES[field.type]))
    for folder in file.relative_to(root).parts[:-1]:
        name, is_key, value = map(unquote, folder.partition("="))
        if is_key and name not in part.column_names:
            cell = pyarrow.scalar(None if value == HIVE_NULL else value, pyarrow.string())
            part = part.append_column(name, pyarrow.repeat(cell, len(part)))
    return part
