"""The two kinds of failure that reach a user as a message instead of a traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Bad input. The message names the cause and the remedy; the command exits with status 2."""


class RunError(Exception):
    """A run that cannot go on. The command exits with status 1."""


def some(names: Iterable[object], limit: int = 5) -> str:
    """List the first few names and count the rest."""
    listed = [str(name) for name in names]
    more = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + more


def suggest(name: str, known: Iterable[str]) -> str:
    """Say which known name was probably meant, or else list them."""
    known = list(known)
    close = difflib.get_close_matches(name, known, n=1)
    return f"Did you mean {close[0]}?" if close else f"Known: {some(known, 30)}."


def printable(text: str) -> str:
    """Text from a user or a model, with the characters that would steer a terminal spelled out."""
    return "".join(map(_escaped, text))


def _escaped(character: str) -> str:
    if character.isprintable() or character in "\n\t":
        return character
    return character.encode("unicode_escape").decode()
