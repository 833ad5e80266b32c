"""This module composes short training questions from the links between a corpus's passages.

Written questions of two hops are long, and those of one hop are short, so a model that is trained
on them alone learns to count words. Here both kinds are made from the same link, in the same words.
"""

import random
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.data import Question, read_questions, read_rows
from prefetch_rag.util.words import FUNCTION_WORDS, names, sentences

_CUE = re.compile(r"\b([a-z]{3,}) (by |of |to |in |for )?(?:the )?$")
_ROLES = {"written": "author", "directed": "director", "created": "creator", "married": "spouse"}
_ROLES |= {"son": "father", "daughter": "father", "starring": "star", "stars": "star"}
_ABOUT = (
    "Where is {} from?",
    "When was {} born?",
    "What is {} known for?",
    "What is the country of {}?",
    "In which year did {} begin?",
    "What kind of work has {} done?",
    "What award was given to {}?",
    "How large is {}?",
)
_COMPARING = (
    "Which has the older {role}, {one} or {other}?",
    "Do {one} and {other} have a {role} from the same place?",
    "Is the {role} of {one} better known than the {role} of {other}?",
)
FROM_SENTENCES = 400
_OPENINGS = ("What", "Who", "When did", "How many", "Why did", "What is the name of", "Where is")
_OTHER_WORDS = (
    *("type", "kind", "example", "term", "cause", "happen", "result", "considered", "main"),
    *("called", "used", "believe", "amount", "reason", "person", "describe", "occur", "that"),
)


class Link(NamedTuple):
    """The passage `source`, which is about `title`, names the passage `target` in some role."""

    title: str
    role: str
    source: str
    target: str


def composed_questions(folder: Path) -> list[Question]:
    """Return questions of one hop, of two hops, and of two hops from each of two subjects.

    No gold passage of a test question takes part.
    """
    chance, by_role, made = random.Random(0), defaultdict[str, list[Link]](list), []
    held_out = {id for each in read_questions(folder, "test") for id in each.gold_ids}
    rows = [row for row in read_rows(folder / "corpus.jsonl") if row["id"] not in held_out]
    for link in _links(rows):
        title, role, source, target = link
        described = chance.choice([f"the {role} of {title}"] * 2 + [f"{title}'s {role}"])
        direct = f"{chance.choice(['Who is', 'What was'])} {described}?"
        made.append((chance.choice(_ABOUT).format(described), [source, target]))
        made.append((chance.choice([direct, chance.choice(_ABOUT).format(title)]), [source]))
        by_role[role].append(link)
    for role, links in by_role.items():
        for one, other in zip(links[::2], links[1::2], strict=False):
            text = chance.choice(_COMPARING).format(role=role, one=one.title, other=other.title)
            made.append((text, [one.source, one.target, other.source, other.target]))
    for row in chance.sample(rows, FROM_SENTENCES):
        if asked := _from_a_sentence(row["text"], chance):
            made.append((asked, [row["id"]]))
    return [Question(text, text, [], gold) for text, gold in made]


def _from_a_sentence(passage: str, chance: random.Random) -> str | None:
    """Ask for a part of one sentence, in some of its words and in a few that it lacks."""
    words = re.findall(r"[\w'-]+", chance.choice(sentences(passage)))
    if len(words) < 10:
        return None
    size = chance.randint(7, min(len(words), 18))
    words = words[(start := chance.randint(0, len(words) - size)) : start + size]
    del words[(gap := chance.randrange(size - 1)) : gap + 2]
    for _ in range(chance.randint(0, 3)):
        words[chance.randrange(len(words))] = chance.choice(_OTHER_WORDS)
    return f"{chance.choice(_OPENINGS)} {' '.join(words)}?"


def _links(rows: list[dict[str, Any]]) -> Iterator[Link]:
    """Yield at most one link from each passage, and at most one to it."""
    ids, taken = {row["title"]: row["id"] for row in rows}, set()
    for row in rows:
        text, title = row["text"], row["title"].partition(" (")[0]
        for at in names(text):
            target, cue = ids.get(text[at]), _CUE.search(text[max(0, at.start - 40) : at.start])
            is_new = target and target not in taken and text[at] not in title
            if is_new and cue and (role := _role(cue[1], cue[2] or "")):
                taken.add(target)
                yield Link(title, role, row["id"], str(target))
                break


def _role(word: str, preposition: str) -> str | None:
    """Name what follows a word: after "founded by" comes the founder, after "band" the band."""
    if word in _ROLES:
        return _ROLES[word]
    if word.endswith("ed"):
        return f"{word[:-1]}r" if preposition == "by " else None
    is_noun = word not in FUNCTION_WORDS and not word.endswith(("ing", "s"))
    return word if is_noun and not preposition else None
