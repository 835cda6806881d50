"""Find the columns that play a model's roles, by their usual names."""

import re
from collections.abc import Mapping, Sequence

from ...errors import DataError

Vocabulary = Mapping[str, Sequence[str]]
"""For each role, lines of words that name it. A word of an earlier line wins over one of a later line."""

_AFFIXES = re.compile(r"(?:n|num|number|no)(?: of)? (.+)|(.+?) ?(?:ids?|idx|index|name|number|no)")


def _rank(name: str, lines: Sequence[str]) -> tuple[int, bool] | None:
    """How well a name fits a role. `WorkerId`, `worker_name` and `n_trials` count, after the bare words."""
    words = " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).casefold()
    affixed = _AFFIXES.fullmatch(words)
    stem = affixed[1] or affixed[2] if affixed else words
    for place, line in enumerate(lines):
        if {stem, stem.removesuffix("s"), words} & set(line.split()):
            return place, affixed is not None and not words.endswith("id")
    return None


def candidates(names: Sequence[str], lines: Sequence[str]) -> list[str]:
    """The names that fit a role best: none, one, or several that tie."""
    ranks = {name: rank for name in names if (rank := _rank(name, lines)) is not None}
    return [name for name, rank in ranks.items() if rank == min(ranks.values())]


def named_roles(names: Sequence[str], vocabulary: Vocabulary) -> dict[str, str]:
    """The column of each role that exactly one name fits best."""
    found = {role: candidates(names, lines) for role, lines in vocabulary.items()}
    return {role: own[0] for role, own in found.items() if len(own) == 1}


def in_role_order(names: Sequence[str], vocabulary: Vocabulary, advice: str = "") -> tuple[str, ...]:
    """A column for each role. With no column to spare, those of unknown name fill the open roles in order."""
    found = named_roles(names, vocabulary)
    rest = [name for name in names if name not in found.values()]
    open_roles = [role for role in vocabulary if role not in found]
    if open_roles and len(rest) != len(open_roles):
        raise DataError.of(
            "The model takes {count} columns ({roles}), and the names {names} do not say which is the "
            "{role}. Name that column '{role}', or {advice:pass only those columns}, in that "
            "order.{remedy}",
            count=len(vocabulary),
            roles=", ".join(vocabulary),
            names=", ".join(names[:12]),
            role=open_roles[0],
            remedy=advice,
        )
    found |= dict(zip(open_roles, rest, strict=False))
    return tuple(found[role] for role in vocabulary)
