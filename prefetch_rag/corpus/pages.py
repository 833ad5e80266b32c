"""This module finds the title and the main content of a saved web page."""

import re
from collections.abc import Iterator
from pathlib import Path

from bs4 import Tag
from chardet import EncodingEra

from prefetch_rag.corpus.files import MAX_MARKUP_MB, read_text
from prefetch_rag.corpus.markup import as_markdown, erase, parse
from prefetch_rag.errors import PrefetchRagError

_ROLES = {"navigation", "banner", "contentinfo", "search", "menu", "menubar", "dialog"}
# These match the words of a tag's class or id.
_MENUS = re.compile(
    r"\b(nav(bar|box|igation)?|(main|top|side|sub)?menu|side(bar)?|dropdown|portlet|breadcrumbs?"
    r"|toc|editsection|footer|header|masthead|share|social|related|catlinks|skip|jump)\b"
)
_NOTICES = re.compile(r"\b(cookies?|consent) (banner|bar|notice|popup)\b|^(site |page )?footer$")
_BOXES = {"div", "ul", "ol", "section", "aside", "table", "header", "footer", "form"}
MIN_MENU_LINKS = 3
MIN_PROSE = 60


def read_html(path: Path) -> tuple[str, str]:
    # A page may name any encoding, however rare.
    title, page = parse(read_text(path, MAX_MARKUP_MB, EncodingEra.ALL))
    for tag in list(_Page(page).furniture()):
        erase(tag)
    if not ((text := as_markdown(page)) or title):
        raise PrefetchRagError(f"{path}: it has no text; if scripts write the page, save it whole")
    return title, text or title


class _Page:
    """This finds the parts of a page whose markup or links show that they are not content.

    Everything else stays, because keeping only what looks like an article loses tables and lists.
    """

    def __init__(self, page: Tag) -> None:
        self._page = page
        # Tags are known by identity, since tags with equal markup are equal.
        self._prose: dict[int, int] = {}
        self._linked: dict[int, int] = {}
        self._links: dict[int, int] = {}
        for tag in reversed([page, *page.find_all()]):
            inner = [id(each) for each in tag.contents if isinstance(each, Tag)]
            prose = _own_text(tag) + sum(self._prose[each] for each in inner)
            linked, is_link = sum(self._linked[each] for each in inner), _is_link(tag)
            self._prose[id(tag)] = 0 if is_link else prose
            self._linked[id(tag)] = linked + prose * is_link
            self._links[id(tag)] = sum(self._links[each] for each in inner) + is_link
        mains = [it for it in page.select("main, [role=main]") if self._prose[id(it)]]
        self._main = mains[0] if len(mains) == 1 else None
        self._above_main = {id(it) for it in self._main.parents} if self._main else set()
        self._titled = (
            {id(it) for it in heading.parents} if (heading := (self._main or page).h1) else set()
        )

    def furniture(self) -> Iterator[Tag]:
        if not self._prose[id(self._page)]:  # The page is nothing but links.
            return
        waiting, has_begun = [(self._page, False)], False
        while waiting:
            tag, in_article = waiting.pop()
            if self._is_furniture(tag, in_article, has_begun):
                yield tag
                continue
            has_begun |= tag.name == "h1" or _own_text(tag) >= MIN_PROSE
            in_article |= tag is self._main or tag.name in ("article", "section")
            waiting += [(it, in_article) for it in reversed(tag.contents) if isinstance(it, Tag)]

    def _is_furniture(self, tag: Tag, in_article: bool, has_begun: bool) -> bool:
        prose, linked = self._prose[id(tag)], self._linked[id(tag)]
        if tag is self._main or id(tag) in self._above_main or id(tag) in self._titled:
            return False
        if 2 * prose > self._prose[id(self._page)] and (in_article or not self._main):
            return False
        if self._main and id(tag.parent) in self._above_main:
            return True
        if tag.name == "nav" or tag.get("role") in _ROLES:
            return True
        names = re.sub("[-_]", " ", " ".join(map(str, _names(tag))).lower())
        if not in_article and (tag.name == "footer" or _NOTICES.search(names)):
            return True
        if tag.name in (*_BOXES, "span", "a") and linked > prose and _MENUS.search(names):
            return True
        is_menu = tag.name in _BOXES and self._links[id(tag)] >= MIN_MENU_LINKS
        return is_menu and linked > 3 * prose and not has_begun


def _names(tag: Tag) -> Iterator[object]:
    return filter(None, (tag.get("id"), *tag.get_attribute_list("class")))


def _is_link(tag: Tag) -> bool:
    return tag.name == "a" and tag.has_attr("href")


def _own_text(tag: Tag) -> int:
    return sum(len(it.text.strip()) for it in tag.contents if not isinstance(it, Tag))
