"""Converts the table on standard input to JSON Lines, with one object for each row.

Arguments: the format (parquet, arrow, arrow-stream or csv), the maximum output size in bytes, and the name of the
text column, which may be empty.
"""

import csv
import io
import json
import sys
from collections.abc import Iterator
from typing import Any

Row = dict[str, Any]

# A table's only column is read as text, unless it has one of these names.
NON_TEXT_COLUMNS = ("messages", "conversations", "input_ids")


def read_csv_rows(data: bytes, column: str) -> Iterator[Row]:
    text = data.decode().lstrip("\n")
    delimiter = max(",;\t", key=text.partition("\n")[0].count)
    csv.field_size_limit(sys.maxsize)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=delimiter != "\t")
    header = [name.strip() for name in next(reader, [])]
    column_names = [name for name in header if name]
    if len(set(column_names)) < len(column_names):
        raise ValueError(f"its header repeats a column name: {', '.join(column_names)}")
    has_letters = any(map(str.isalpha, text.partition("\n")[2]))
    if not column and len(header) == 1 and header[0].isidentifier() and header[0].islower() and has_letters:
        header = [header[0] if header[0] in NON_TEXT_COLUMNS else "text"]
    for cells in reader:
        if not any(cell.strip() for cell in cells):
            continue
        if len(cells) < len(column_names) or any(cells[len(header) :]):
            raise ValueError(f"line {reader.line_num} has {len(cells)} fields, and the header has {len(header)}")
        yield {name: cell or None for name, cell in zip(header, cells, strict=False)}


def read_arrow_rows(data: bytes, table_format: str, column: str) -> Iterator[Row]:
    import pyarrow
    from pyarrow import ipc, parquet, types

    source = pyarrow.BufferReader(data)
    if table_format == "parquet":
        batches = parquet.ParquetFile(source).iter_batches(batch_size=1024)
    elif table_format == "arrow":
        reader = ipc.open_file(source)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = ipc.open_stream(source)
    for batch in batches:
        non_primitive_fields = [field for field in batch.schema if not types.is_primitive(field.type)]
        is_single_text_column = (
            not column and len(non_primitive_fields) == 1 and str(non_primitive_fields[0].type).endswith("string")
        )
        if is_single_text_column and non_primitive_fields[0].name not in NON_TEXT_COLUMNS:
            batch = batch.select([non_primitive_fields[0].name]).rename_columns(["text"])
        for row in batch.to_pylist(maps_as_pydicts="strict"):
            # pandas writes a missing number as NaN, which is not valid JSON.
            yield {name: value if value == value else None for name, value in row.items()}


def make_placeholder(value: object) -> Row:
    """Return a JSON placeholder for a non-serializable value, such as bytes or a date."""
    return {"type": type(value).__name__}


def main() -> None:
    table_format, max_bytes, column = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    data = sys.stdin.buffer.read()
    byte_count = 0
    try:
        for row in (
            read_csv_rows(data, column) if table_format == "csv" else read_arrow_rows(data, table_format, column)
        ):
            line = json.dumps(row, ensure_ascii=False, default=make_placeholder).encode()
            byte_count += sys.stdout.buffer.write(line)
            sys.stdout.buffer.write(b"\n")
            if byte_count > max_bytes:
                raise ValueError(f"it exceeds the limit of {max_bytes // 10**6} MB. Use a subset")
    except ImportError:
        raise
    except Exception as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
