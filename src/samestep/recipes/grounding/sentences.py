"""Sentences with marked roles, such as `[ARG0: a man] [V=ride: rides] [ARG1: a bike]`."""

import re
from typing import Any

import samestep
from samestep.recipes.grounding.queries import VERB

EXAMPLE = "[ARG0: a man] [V: rides] [ARG1: a bike]"

_MARKED = re.compile(r"\[([^\[\]:=]+)(?:=([^\[\]:]+))?:([^\[\]]*)\]")
_WORD = re.compile(r"[^\s.,;:!?\"“”()]+")


def parse_sentence(sentence: str, where: str) -> dict[str, Any]:
    """A query's "tokens", in lower case, and its "roles", without boxes.

    A lemma that is not given is a verb's first word, or another role's last.
    """
    tokens: list[str] = []
    roles: list[dict[str, Any]] = []
    *pieces, rest = _MARKED.split(sentence)
    if not pieces or any(bracket in text for text in [*pieces[::4], rest] for bracket in "[]"):
        raise samestep.InputError(
            f"{where}: {sentence[:200]!r} is not a sentence with marked roles. Write {EXAMPLE!r}."
        )
    for i in range(0, len(pieces), 4):
        before, label, lemma, text = pieces[i : i + 4]
        tokens += _WORD.findall(before.lower())
        label, words = label.strip().upper(), _WORD.findall(text.lower())
        if not label or not words:
            raise samestep.InputError(
                f"{where}: a role in {sentence[:200]!r} lacks its label or its words. "
                f"Write {EXAMPLE!r}."
            )
        roles.append(
            {
                "role": label,
                "tokens": list(range(len(tokens), len(tokens) + len(words))),
                "lemma": (lemma or "").strip().lower() or words[0 if label == VERB else -1],
                "boxes": [],
            }
        )
        tokens += words
    return {"tokens": tokens + _WORD.findall(rest.lower()), "roles": roles}
