"""A problem that the report has found."""

from typing import NamedTuple


class Finding(NamedTuple):
    what: str
    step: int
    evidence: str
    remedy: str
    shows: dict[str, str] = {}  # the part of the page's address that shows it
