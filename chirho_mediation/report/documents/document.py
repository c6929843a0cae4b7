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

TEXT_WIDTH, TEXT_HEIGHT = 6.3, 8.0  # inches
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
    right: Sequence[bool]  # for each column
    headers: Sequence[int] = (0,)  # the rows that are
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
        file, stream = _blank(self.title), BytesIO()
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
                case Picture(caption, _, png):
                    picture = file.add_picture(BytesIO(png), Inches(TEXT_WIDTH))
                    if (shrink := Inches(TEXT_HEIGHT) / picture.height) < 1:
                        picture.width, picture.height = int(picture.width * shrink), Inches(TEXT_HEIGHT)
                    file.paragraphs[-1].paragraph_format.keep_with_next = True
                    file.add_paragraph(_xml(caption), "Caption")
        file.save(stream)
        return stream.getvalue()


def _xml(text: str) -> str:
    return _NOT_XML.sub("\ufffd", text)


def _blank(title: str) -> Any:
    file = docx.Document()
    properties, section = file.core_properties, file.sections[0]
    properties.title, properties.author, properties.comments = _xml(title)[:255], "", ""
    section.left_margin = section.right_margin = Inches(1.1)
    for name in ("Heading 1", "Heading 2", "Caption"):
        file.styles[name].font.color.rgb = RGBColor(0, 0, 0)
    file.styles["Caption"].font.bold, file.styles["Caption"].font.italic = False, True
    file.add_heading(_xml(title), 1)
    return file


def _add_grid(file: Any, grid: Grid) -> None:
    """It has a journal's rules: above and below each header, and at the foot."""
    file.add_paragraph(_xml(grid.caption), "Caption").paragraph_format.keep_with_next = True
    table = file.add_table(len(grid.rows), len(grid.right))
    lengths = [min(max(map(len, column)), 45) + 4 for column in zip(*grid.rows, strict=True)]
    for number, (row, texts) in enumerate(zip(table.rows, grid.rows, strict=True)):
        is_header = number in grid.headers
        for cell, text, right, length in zip(row.cells, texts, grid.right, lengths, strict=True):
            cell.width, paragraph = Inches(TEXT_WIDTH * length / sum(lengths)), cell.paragraphs[0]
            run = paragraph.add_run(_xml(text).strip())
            run.font.size, run.bold = Pt(9), is_header or None
            paragraph.alignment = WD_ALIGN_PARAGRAPH.RIGHT if right else None
            paragraph.paragraph_format.space_after = Pt(2)
            paragraph.paragraph_format.left_indent = Pt(10) if text.startswith(" ") else None
            if sides := ("top", "bottom") if is_header else ("bottom",) * (number == len(grid.rows) - 1):
                borders = OxmlElement("w:tcBorders")
                borders.extend(
                    OxmlElement(f"w:{side}", {qn("w:val"): "single", qn("w:sz"): "4"}) for side in sides
                )
                cell._tc.get_or_add_tcPr().append(borders)
    file.add_paragraph().add_run(_xml(grid.note)).font.size = Pt(9)
