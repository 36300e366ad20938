"""Contrastive sampling: distractors that differ from a query in just one role."""

import itertools
import random
import sys
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from samestep.recipes.grounding.queries import MAX_DISTRACTORS, VERB, Query

CONTRASTED = (VERB, "ARG0", "ARG1", "ARG2", "ARGM-LOC")
UNGROUNDED = "<none>"
ABSENT = -1


class DistractorSampler:
    """A sampler of distractors, by index among one split's queries. No two share a clip."""

    def __init__(self, queries: Sequence[Query]) -> None:
        self.lemmas = np.full((len(queries), len(CONTRASTED)), ABSENT, np.int32)
        self.roles: list[tuple[str, ...]] = []
        codes: dict[tuple[str, str], int] = {}
        holders = defaultdict(list)
        for i, query in enumerate(queries):
            lemmas: dict[str, str] = {}
            for role in query.roles:
                if role.role in CONTRASTED:
                    has_lemma = role.boxes or role.role == VERB
                    lemmas.setdefault(role.role, role.lemma if has_lemma else UNGROUNDED)
            for label, lemma in lemmas.items():
                code = codes.setdefault((label, lemma), len(codes))
                self.lemmas[i, CONTRASTED.index(label)] = code
                holders[code].append(i)
            self.roles.append(tuple(map(sys.intern, lemmas)))
        self.holders = [np.array(holders[code]) for code in range(len(codes))]
        names, self.clips = np.unique([query.clip for query in queries], return_inverse=True)
        self.clip_count = len(names)

    def pool(self, index: int, role: str) -> np.ndarray:
        """The queries on other clips that share all of this one's lemmas but that of `role`."""
        column, own = CONTRASTED.index(role), self.lemmas[index]
        shared = [CONTRASTED.index(other) for other in self.roles[index] if other != role]
        rarest = min((self.holders[own[other]] for other in shared), key=len, default=None)
        found = np.arange(len(self.lemmas)) if rarest is None else rarest
        lemmas = self.lemmas[found]
        fit = (lemmas[:, shared] == own[shared]).all(1) & (lemmas[:, column] != own[column])
        return found[fit & (self.clips[found] != self.clips[index])]

    def for_training(self, index: int, rng: random.Random) -> list[int]:
        """Three distractors: on the toss of a coin, all random or from up to three roles' pools."""
        own = self.roles[index]
        roles = rng.sample(own, min(len(own), MAX_DISTRACTORS)) if rng.random() < 0.5 else []
        return self._draw(index, roles, MAX_DISTRACTORS, rng)

    def for_evaluation(self, index: int, rng: random.Random) -> list[int]:
        """One distractor for each of the first three roles."""
        roles = self.roles[index][:MAX_DISTRACTORS]
        return self._draw(index, roles, len(roles) or MAX_DISTRACTORS, rng)

    def _draw(self, index: int, roles: Sequence[str], count: int, rng: random.Random) -> list[int]:
        pools = itertools.cycle([self.pool(index, role) for role in roles] or [np.empty(0, int)])
        drawn = [index]
        for pool in itertools.islice(pools, min(count, self.clip_count - 1)):
            taken = self.clips[drawn]
            pool = pool[(self.clips[pool, None] != taken).all(1)]
            choice = int(pool[rng.randrange(len(pool))]) if len(pool) else index
            while self.clips[choice] in taken:
                choice = rng.randrange(len(self.clips))
            drawn.append(choice)
        return drawn[1:]
