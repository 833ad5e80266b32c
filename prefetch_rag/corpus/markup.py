"""HTML is turned into Markdown that has headings, lists and tables, but no links or emphasis."""

import copy
import warnings

from bs4 import BeautifulSoup, Tag, XMLParsedAsHTMLWarning
from markdownify import MarkdownConverter

# A longer list gets bullets, because markdownify counts the items before each one anew.
MAX_NUMBERED = 2000
MAX_COLUMNS = 1000
_UNSEEN = ("script", "style", "template", "noscript", "svg")
_BLOCKS = ("address", "aside", "center", "details", "figure", "footer", "form", "header", "main")
_TYPED = ("text", "number", "date", "time", "email", "tel", "url")
_AS_MARKDOWN = MarkdownConverter(
    heading_style="atx",
    strip=["a", "img", "video", "b", "strong", "i", "em"],
    escape_asterisks=False,
    escape_underscores=False,
    table_infer_header=True,
    sub_symbol="~",  # Otherwise 10<sup>6</sup> would read as 106.
    sup_symbol="^",
    wrap=True,
    wrap_width=None,
)


def parse(markup: str | bytes) -> tuple[str, BeautifulSoup]:
    """Return a page's title, and the part of it that a browser shows."""
    with warnings.catch_warnings(action="ignore", category=XMLParsedAsHTMLWarning):
        page = BeautifulSoup(markup, "lxml", huge_tree=True)
    title = " ".join(page.title.get_text().split()) if page.title else ""
    for tag in page.find_all(("title", *_UNSEEN)):
        erase(tag)
    for tag in page.select("input, select, [aria-checked]"):
        _write_value(tag)
    for picture in page.select("td > img[alt]:only-child"):  # It may be a tick or a cross.
        if not (picture.parent and picture.parent.get_text(strip=True)):
            picture.replace_with(str(picture["alt"]))
    return title, page


def _write_value(control: Tag) -> None:
    """Make a form's control the text of what is ticked, chosen or typed in it."""
    kind = str(control.get("type", "text")).lower()
    if control.name == "select":
        chosen = control.select("[selected]") or control.select("option", limit=1)
        value = ", ".join(option.get_text() for option in chosen)
        control.clear()
    elif control.name != "input" or kind in ("checkbox", "radio"):
        is_ticked = control.has_attr("checked") or control.get("aria-checked") == "true"
        value = "[x]" if is_ticked else "[ ]"
    else:
        value = str(control.get("value", "")) * (kind in _TYPED)
    before, after = control.previous_element, control.next_element
    left = "" if isinstance(before, str) and before[-1:].isspace() else " "
    right = "" if isinstance(after, str) and after[:1].isspace() else " "
    control.insert(0, value and left + value + right)


def erase(tag: Tag) -> None:
    """Empty a tag. Taking it out of its parent would search all its siblings."""
    tag.clear()
    tag.name = "span"


def markdown_of(body: str) -> str:
    return as_markdown(parse(f"<body>{body}</body>")[1])


def as_markdown(page: BeautifulSoup) -> str:
    for tag in page.find_all((*_BLOCKS, "nav", "summary")):  # Their words must not run together.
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
        while cells or column <= max(spanning, default=-1):
            if column in spanning:
                cell, rows = spanning.pop(column)
                cell = copy.copy(cell)
            else:
                rows = _span(cell := cells.pop(0) if cells else Tag(name="td"), "rowspan")
            if rows > 1:
                spanning[column] = cell, rows - 1
            row.append(cell)
            column += min(_span(cell, "colspan"), MAX_COLUMNS)


def _span(cell: Tag, name: str) -> int:
    return max(1, int(value)) if (value := str(cell.get(name, ""))).isdecimal() else 1
