"""A document as plain blocks, and its two forms. Text stays text in both."""

import re
from base64 import b64encode
from collections.abc import Sequence
from io import BytesIO
from typing import Any, NamedTuple

import docx
from docx.enum.text import WD_ALIGN_PARAGRAPH
from docx.oxml import OxmlElement
from docx.oxml.ns import qn
from docx.shared import Inches, Pt, RGBColor
from jinja2 import Environment, PackageLoader, StrictUndefined

TEXT_WIDTH = 6.3  # inches
TEXT_HEIGHT = 8.0  # inches
MAX_COLUMN_CHARACTERS = 45  # a longer cell wraps, and does not widen its column
MAX_TITLE_PROPERTY_LENGTH = 255  # the most that Word's file properties take
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


class Heading(NamedTuple):
    text: str


class Paragraph(NamedTuple):
    text: str


class Code(NamedTuple):
    text: str


class Bullets(NamedTuple):
    items: Sequence[str]


class Grid(NamedTuple):
    """A first cell that starts with a space is indented."""

    caption: str
    rows: Sequence[Sequence[str]]
    right: Sequence[bool]  # whether each column is aligned to the right
    headers: Sequence[int] = (0,)  # the positions of the header rows
    note: str = ""


class Picture(NamedTuple):
    caption: str
    svg: bytes
    png: bytes


Block = Heading | Paragraph | Code | Bullets | Grid | Picture


class Document(NamedTuple):
    title: str
    blocks: Sequence[Block]

    def html(self) -> bytes:
        environment = Environment(
            loader=PackageLoader(__package__, ""), autoescape=True, undefined=StrictUndefined
        )
        environment.filters["base64"] = lambda content: b64encode(content).decode()
        blocks = [(type(block).__name__, block) for block in self.blocks]
        return environment.get_template("page.html").render(title=self.title, blocks=blocks).encode()

    def word(self) -> bytes:
        file = _blank(self.title)
        for block in self.blocks:
            match block:
                case Heading(text):
                    file.add_heading(_xml(text), 2)
                case Paragraph(text):
                    file.add_paragraph(_xml(text))
                case Code(text):
                    file.add_paragraph(_xml(text), "macro")
                case Bullets(items):
                    for item in items:
                        file.add_paragraph(_xml(item), "List Bullet")
                case Grid():
                    _add_grid(file, block)
                case Picture():
                    _add_picture(file, block)
        stream = BytesIO()
        file.save(stream)
        return stream.getvalue()


def _xml(text: str) -> str:
    """Replace the control characters that XML cannot hold."""
    return _NOT_XML.sub("\ufffd", text)


def _blank(title: str) -> Any:
    file = docx.Document()
    properties = file.core_properties
    properties.title = _xml(title)[:MAX_TITLE_PROPERTY_LENGTH]
    properties.author = ""
    properties.comments = ""
    section = file.sections[0]
    section.left_margin = section.right_margin = Inches(1.1)
    for name in ("Heading 1", "Heading 2", "Caption"):
        file.styles[name].font.color.rgb = RGBColor(0, 0, 0)
    file.styles["Caption"].font.bold = False
    file.styles["Caption"].font.italic = True
    file.add_heading(_xml(title), 1)
    return file


def _add_picture(file: Any, picture: Picture) -> None:
    """It is as wide as the text, unless that would make it taller than the page."""
    shape = file.add_picture(BytesIO(picture.png), Inches(TEXT_WIDTH))
    scale = Inches(TEXT_HEIGHT) / shape.height
    if scale < 1:
        shape.width = int(shape.width * scale)
        shape.height = Inches(TEXT_HEIGHT)
    file.paragraphs[-1].paragraph_format.keep_with_next = True
    file.add_paragraph(_xml(picture.caption), "Caption")


def _add_grid(file: Any, grid: Grid) -> None:
    """It has a journal's rules: above and below each header, and at the foot."""
    file.add_paragraph(_xml(grid.caption), "Caption").paragraph_format.keep_with_next = True
    table = file.add_table(len(grid.rows), len(grid.right))
    widths = _column_widths(grid)
    for number, (row, texts) in enumerate(zip(table.rows, grid.rows, strict=True)):
        is_header = number in grid.headers
        for cell, text, is_right, width in zip(row.cells, texts, grid.right, widths, strict=True):
            cell.width = width
            _fill_cell(cell, text, is_right, is_header)
            if is_header:
                _add_rules(cell, "top", "bottom")
            elif number == len(grid.rows) - 1:
                _add_rules(cell, "bottom")
    file.add_paragraph().add_run(_xml(grid.note)).font.size = Pt(9)


def _column_widths(grid: Grid) -> list[Inches]:
    """Share the page's width in proportion to each column's longest cell, with some padding."""
    longest = [max(map(len, column)) for column in zip(*grid.rows, strict=True)]
    lengths = [min(length, MAX_COLUMN_CHARACTERS) + 4 for length in longest]
    return [Inches(TEXT_WIDTH * length / sum(lengths)) for length in lengths]


def _fill_cell(cell: Any, text: str, is_right: bool, is_header: bool) -> None:
    paragraph = cell.paragraphs[0]
    run = paragraph.add_run(_xml(text).strip())
    run.font.size = Pt(9)
    if is_header:
        run.bold = True
    if is_right:
        paragraph.alignment = WD_ALIGN_PARAGRAPH.RIGHT
    paragraph.paragraph_format.space_after = Pt(2)
    if text.startswith(" "):
        paragraph.paragraph_format.left_indent = Pt(10)


def _add_rules(cell: Any, *sides: str) -> None:
    borders = OxmlElement("w:tcBorders")
    for side in sides:
        borders.append(OxmlElement(f"w:{side}", {qn("w:val"): "single", qn("w:sz"): "4"}))
    cell._tc.get_or_add_tcPr().append(borders)
