"""Where a text file's header is, and what separates its fields."""

import csv
import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from chirho_mediation.errors import DataError, OptionError
from chirho_mediation.tables.encodings import BYTES, decode_cell
from chirho_mediation.tables.grid import HEAD_ROWS, header_score, width_of
from chirho_mediation.tables.limits import BLOCK_BYTES, MAX_LINE_BYTES
from chirho_mediation.tables.raw import Reading

SEPARATORS = ",;\t|"
_BYTE_ORDER_MARK = "\ufeff".encode().decode(BYTES)
_CONTROL = re.compile("[\x00-\x08\x0e-\x19\x1b-\x1f]")
_MAX_CONTROL_SHARE = 0.02  # a file with more control characters than this is not text


class Layout(NamedTuple):
    separator: str
    header: list[str]
    lines: int  # up to and including the header
    offset: int  # where the data begin, in bytes


def lines_of(path: Path, offset: int = 0) -> Generator[str, None, None]:
    """Give each line as BYTES, with its end. Two carriage returns and a line feed count as one end."""
    with path.open(encoding=BYTES, newline="") as stream:
        stream.seek(offset)
        previous = ""
        for line in iter(lambda: stream.readline(MAX_LINE_BYTES), ""):
            if len(line) == MAX_LINE_BYTES:
                raise DataError(f"a line is longer than the limit of {MAX_LINE_BYTES // 2**20} MB")
            if line == "\r\n" and previous.endswith("\r"):
                line = previous + line
            elif previous:
                yield previous
            previous = line
        if previous:
            yield previous


def head_of(path: Path) -> list[str]:
    """The first lines, and fewer of them if they are long."""
    lines = []
    size = 0
    with closing(lines_of(path)) as source:
        for line in islice(source, 2 * HEAD_ROWS):
            lines.append(line)
            size += len(line)
            if size > BLOCK_BYTES and len(lines) > 10:
                break
    return lines


def is_binary(path: Path) -> bool:
    with path.open(encoding=BYTES, newline="") as stream:
        start = stream.read(2**16)
    unpadded = start.rstrip("\0") or start
    return len(_CONTROL.findall(unpadded)) > _MAX_CONTROL_SHARE * len(start) + 1


def find_layout(head: list[str], names: Sequence[str], reading: Reading) -> Layout:
    """Choose the separator under which some row holds the names asked for. A title row cannot mislead that."""
    matches, layout = _best_header(head, names, SEPARATORS, reading)
    if matches < len(names) or not names:
        # Titles and names hold spaces too, so spaces separate only if nothing else does.
        spaced_matches, spaced_layout = _best_header(head, names, " ", reading)
        is_one_column = len(layout.header) < 2
        only_spaces_match = matches == 0 and spaced_matches > 0
        if spaced_matches >= matches and (is_one_column or only_spaces_match):
            layout = spaced_layout
    if _has_row_names(head, layout):
        return layout._replace(header=["", *layout.header])
    return layout


def _best_header(
    head: list[str], names: Sequence[str], separators: str, reading: Reading
) -> tuple[int, Layout]:
    """Return how many of the names the highest-scoring header holds, and its layout."""
    lines = [head[0].removeprefix(_BYTE_ORDER_MARK), *head[1:]]
    highest_score = (-1, -1)
    layout = Layout(",", [], 0, 0)
    for number in range(min(len(lines), HEAD_ROWS)):
        if reading.skips(number + 1):
            continue
        for separator in separators:
            reader = csv.reader(lines[number:], delimiter=separator, skipinitialspace=True)
            try:
                row = list(map(decode_cell, next(reader)))
            except csv.Error:  # a wide line under the wrong separator is one overlong field
                continue
            score = header_score(row, names)
            if score > highest_score:
                highest_score = score
                end = number + reader.line_num
                layout = Layout(separator, row, end, sum(map(len, head[:end])))
        if highest_score[0] == len(names):
            break
    return highest_score[0], layout


def _has_row_names(head: list[str], layout: Layout) -> bool:
    """R's write.table gives its row names no title. Only its quotes tell that from a title that was lost."""
    lines = head[layout.lines :]
    if not lines or not head[layout.lines - 1].removeprefix(_BYTE_ORDER_MARK).startswith('"'):
        return False
    try:
        reader = csv.reader(lines, delimiter=layout.separator, skipinitialspace=True)
        rows = [row for row in islice(reader, HEAD_ROWS // 2) if width_of(row) > 1]
    except csv.Error:
        return False
    if not rows or any(len(row) != len(layout.header) + 1 for row in rows):
        return False
    if lines[0].startswith('"'):  # R quotes its row names, even if they are numbers, and no other numbers
        starts_with_row_name = lines[0].count('"') < 2 * len(rows[0]) or not any(
            re.match(r"-?\d", c) for c in rows[0][1:]
        )
    else:  # pandas counts from 0
        starts_with_row_name = rows[0][0] == "0"
    return (
        starts_with_row_name
        and any(row[-1].strip() for row in rows)
        and len({row[0] for row in rows}) == len(rows)
    )


@contextmanager
def records(path: Path, layout: Layout, reading: Reading) -> Iterator[Iterator[tuple[int, list[str]]]]:
    """Give each row under the header, as BYTES, with the number of its first line.

    The file is closed even if a row is refused, because Windows cannot remove a temporary copy that is open.
    """
    with closing(lines_of(path, layout.offset)) as lines:
        yield _numbered(lines, layout, reading)


def _numbered(lines: Iterator[str], layout: Layout, reading: Reading) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=layout.separator, skipinitialspace=True)
    line = layout.lines + 1
    try:
        for row in reader:
            last = layout.lines + reader.line_num
            if last > line and _swallows_rows(row, layout):
                raise csv.Error("a quoted value runs on over what look like whole rows")
            if not reading.skip_lines:
                yield line, row
            elif not reading.skips(line):
                if any(map(reading.skips, range(line, last + 1))):
                    raise OptionError(f"skip_lines splits the row on lines {line}-{last}; name all of it")
                yield line, row
            line = last + 1
    except csv.Error as error:
        raise DataError(
            f"line {line} cannot be read ({error}); look there for a quote that is not closed"
        ) from None
    reading.check_skips(line - 1, "line")


def _swallows_rows(row: list[str], layout: Layout) -> bool:
    """Whether a row of several lines holds what look like whole rows, as it does after a quote that is not closed."""
    separators_in_a_row = len(layout.header) - 1
    later_lines = re.split(r"\r*\n|\r", layout.separator.join(row))[1:]
    full_lines = sum(line.count(layout.separator) == separators_in_a_row for line in later_lines)
    if full_lines <= len(later_lines) / 2:
        return False
    return sum(cell.count(layout.separator) for cell in row) >= separators_in_a_row
