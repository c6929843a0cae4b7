"""How much input is read. The limits lie well above real use, and keep a bad file from exhausting memory."""

from chirho_mediation.errors import DataError

MAX_TABLE_ROWS = 20_000_000
MAX_BYTES = 4 * 2**30
MAX_SHEET_CELLS = 50_000_000
MAX_LINE_BYTES = 2**26
BLOCK_BYTES = 2**22  # how much of a file is held at a time
SAMPLE_SIZE = 1000  # rows that show what is usual in a column, at a cost that does not grow with the table
_ALWAYS_UNPACKED = 2**28  # bytes that any packed file may unpack to, however small it is
_MAX_PACKING_RATIO = 100  # past that size, a file may unpack to this many times its own


def sampling_step(count: int, size: int = SAMPLE_SIZE) -> int:
    """Return the step of a slice that takes at most `size` of `count` items, evenly spaced."""
    return count // size + 1


def unpacked_limit(packed: int) -> int:
    """Return how many bytes a file of this size may unpack to."""
    return min(MAX_BYTES, max(_ALWAYS_UNPACKED, _MAX_PACKING_RATIO * packed))


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise DataError(
            f"the file holds more than the limit of {limit / 2**20:,.0f} MB once unpacked; "
            "save the model's columns alone, as plain CSV or Parquet"
        )


def check_rows(rows: int) -> None:
    if rows > MAX_TABLE_ROWS:
        raise DataError(
            f"the table has more than the limit of {MAX_TABLE_ROWS:,} rows; analyse a random sample of them"
        )
