"""HTML as Markdown that has headings, lists and tables, but no links or emphasis."""

import copy
import warnings

from bs4 import BeautifulSoup, Tag, XMLParsedAsHTMLWarning
from markdownify import MarkdownConverter

# markdownify counts the items before each one anew.
MAX_NUMBERED = 2000
MAX_COLUMNS = 1000
_UNSEEN = ("script", "style", "template", "noscript", "svg")
_BLOCKS = ("address", "aside", "center", "details", "figure", "footer", "form", "header", "main")
_AS_MARKDOWN = MarkdownConverter(
    heading_style="atx",
    strip=["a", "img", "video", "b", "strong", "i", "em"],
    escape_asterisks=False,
    escape_underscores=False,
    table_infer_header=True,
    sub_symbol="~",  # else 10<sup>6</sup> would read as 106
    sup_symbol="^",
    wrap=True,
    wrap_width=None,
)


def parse(markup: str) -> tuple[str, BeautifulSoup]:
    """A page's title, and what it shows."""
    with warnings.catch_warnings(action="ignore", category=XMLParsedAsHTMLWarning):
        page = BeautifulSoup(markup, "lxml", huge_tree=True)
    title = " ".join(page.title.get_text().split()) if page.title else ""
    for tag in page.find_all(("title", *_UNSEEN)):
        erase(tag)
    return title, page


def erase(tag: Tag) -> None:
    """To take it out of its parent would search all its siblings."""
    tag.clear()
    tag.name = "span"


def as_markdown(page: BeautifulSoup) -> str:
    for tag in page.find_all((*_BLOCKS, "nav", "summary")):  # else their words would run together
        tag.name = "div"
    for each in page.find_all("ol"):
        if len(each.contents) > MAX_NUMBERED:
            each.name = "ul"
    for table in page.find_all("table"):
        _fill_merged_cells(table)
    return str(_AS_MARKDOWN.convert_soup(page)).strip()


def _fill_merged_cells(table: Tag) -> None:
    """Repeat a cell in each row that it spans, or their other cells would shift to the left."""
    spanning: dict[int, tuple[Tag, int]] = {}
    for row in table.select(":scope > tr, :scope > * > tr") if table.find(rowspan=True) else []:
        cells, column = [cell.extract() for cell in row.find_all(("td", "th"), recursive=False)], 0
        while cells or column in spanning:
            if column in spanning:
                cell, rows = spanning.pop(column)
                cell = copy.copy(cell)
            else:
                rows = _span(cell := cells.pop(0), "rowspan")
            if rows > 1:
                spanning[column] = cell, rows - 1
            row.append(cell)
            column += min(_span(cell, "colspan"), MAX_COLUMNS)


def _span(cell: Tag, name: str) -> int:
    return max(1, int(value)) if (value := str(cell.get(name, ""))).isdecimal() else 1
