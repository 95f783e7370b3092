"""Reads Parquet and Arrow files, and the directories that `datasets.save_to_disk` writes."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from robustqa_jax.data.diagnostics import Location
from robustqa_jax.data.formats.tables import Record
from robustqa_jax.errors import UserError

PARQUET_MAGIC, ARROW_FILE_MAGIC, ARROW_STREAM_MAGIC = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"


def is_saved_dataset(path: Path) -> bool:
    return (path / "state.json").is_file() and (path / "dataset_info.json").is_file()


def list_shards(directory: Path) -> list[Path]:
    """Returns a saved dataset's data files, which exclude the `cache-*.arrow` files beside them."""
    state_path = directory / "state.json"
    try:
        shards = json.loads(state_path.read_bytes())["_data_files"]
        return [directory / shard["filename"] for shard in shards]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UserError(f"{state_path} has no valid _data_files list: {error}.") from error


def read_arrow_records(file: IO[bytes], file_name: str, head: bytes) -> Iterator[Record]:
    """Streams the rows of a file whose first bytes are `head`."""
    import pyarrow
    import pyarrow.parquet

    format_name = "Parquet" if head.startswith(PARQUET_MAGIC) else "Arrow"
    try:
        if head.startswith(PARQUET_MAGIC):
            reader = pyarrow.parquet.ParquetFile(file)
            columns = _select_columns(reader.schema_arrow.names)
            batches = reader.iter_batches(batch_size=256, columns=columns)
        elif head.startswith(ARROW_FILE_MAGIC):
            reader = pyarrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(file)
        rows = itertools.chain.from_iterable(
            batch.select(_select_columns(batch.schema.names)).to_pylist() for batch in batches
        )
        for row_number, row in enumerate(rows, 1):
            yield Location(file_name, f"row {row_number}"), row
    except pyarrow.ArrowException as error:
        raise UserError(f"{file_name} is an invalid {format_name} file: {error}") from error


def _select_columns(names: list[str]) -> list[str]:
    """Drops MRQA's token columns, which are large and unused."""
    return [name for name in names if not name.endswith("_tokens")]
