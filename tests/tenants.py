"""Two tenants whose documents answer the same question, and a record of what the model read."""

import re
from typing import NamedTuple

from prefetch_rag.prefetch.fetch import IS_FETCHING
from tests.tiny import tiny_tokenizer

TENANTS = ("acme", "globex")
QUESTION = "Where was the director of the film Harbour Lights born?"
# With these settings every answer fetches at its second token.
FETCHING = {"entropy_threshold": 0, "mode": "sync", "timeout_s": 30}


class Text(NamedTuple):
    id: str
    owner: str | None
    text: str


FILM = Text("film", None, "Harbour Lights is a 1952 film that was directed by Ines Varga.")
AHEAD = [
    Text(f"{it}-ahead", it, f"Ines Varga was a film director. She was born in {it}-ahead.")
    for it in TENANTS
]
LATER = [
    Text(f"{it}-later", it, f"The budget of that film stands in {it}-later.") for it in TENANTS
]


def search(query, tenant=None):
    """The first result is public, so a filter shows no effect on it."""
    found = AHEAD if QUESTION not in query else LATER if IS_FETCHING.get() else [FILM]
    return [each for each in found if tenant is None or each.owner in (None, tenant)]


class Reads(list):
    """The text that each answer's last token was picked behind."""

    def __init__(self, components):
        reads = self

        class Watched(components.sampler):
            def __init__(self, *arguments):
                super().__init__(*arguments)
                reads.append(read := [])
                self._read = read

            def pick(self, logits, ids):
                self._read[:] = ids
                return super().pick(logits, ids)

        components.sampler = Watched

    def texts(self):
        return [tiny_tokenizer().decode(ids) for ids in self]

    def by_tenant(self):
        """For each prompt, the tenant that it names and the private documents that it holds."""
        return sorted(
            (re.search(r"Asked by (\w+)", text)[1], re.findall(r"\w+-(?:ahead|later)", text))
            for text in self.texts()
        )


def own(*kinds):
    return [(it, [f"{it}-{kind}" for kind in kinds]) for it in TENANTS]
