"""Patterns over dotted names: `*` stands for one component or part of one, `**` for any number of components."""

import difflib
import re
from collections.abc import Collection, Iterable


def matching(pattern: str, names: Iterable[str]) -> list[str]:
    # A dot after every component lets `**` match none, at either end too. The root's name has no components.
    expression = re.compile("".join(map(_component_expression, pattern.split(".") if pattern else ())))
    return [name for name in names if expression.fullmatch(name + "." if name else "")]


def nearest(pattern: str, names: Collection[str]) -> list[str]:
    """Up to three patterns that do match, for an error message."""
    general = dict.fromkeys(folded(name) for name in names if name)
    # A missing prefix is the commonest slip, and a poor match for difflib.
    return (matching(f"**.{pattern}", general) or difflib.get_close_matches(pattern, general, cutoff=0.2))[:3]


def folded(name: str) -> str:
    """The name with `*` for each number in it, which it shares with its counterparts in repeated layers."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def _component_expression(component: str) -> str:
    if component == "**":
        return r"(?:[^.]+\.)*"
    return "[^.]*".join(map(re.escape, re.split(r"\*+", component))) + r"\."
