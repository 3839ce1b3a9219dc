"""The keys that a plan sets: which of them the user has fixed, and how they are written as overrides."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from archspan.config.engine import EngineConfig
from archspan.config.layout import Layout
from archspan.config.load import parse_yaml
from archspan.config.rollout import ServersConfig
from archspan.engine.auto import AUTOMATIC
from archspan.errors import UserError
from archspan.types import JsonObject

Settings = dict[str, Any]  # by dotted key

ROLE_SECTIONS = ("reference", "critic", "reward", "teacher")
PREFIXES = ("", *(f"{section}." for section in ROLE_SECTIONS))
SERVER_KEYS = ("placement", "tp", "nodes", "replicas", "memory_fraction")
SIZES = (*(f"{prefix}parallel.{name}" for prefix in PREFIXES for name in asdict(Layout())), "rollout.tp")
SIZES += ("rollout.servers.tp", "rollout.servers.nodes")

DEFAULTS: Settings = {
    **dict.fromkeys(SIZES, 1),
    **{f"rollout.servers.{name}": getattr(ServersConfig(), name) for name in SERVER_KEYS},
    **{f"{section}.parallel": None for section in ROLE_SECTIONS},
    **{f"{section}.placement": "shared" for section in ROLE_SECTIONS},
    **{
        f"{prefix}engine.{name}": getattr(EngineConfig(), name)
        for prefix in PREFIXES
        for name in (*AUTOMATIC, "offload", "backend")
    },
}


def _leaves(key: str, value: object) -> Iterator[tuple[str, object]]:
    if not isinstance(value, dict):
        yield key, value
        return
    for name, inner in value.items():
        yield from _leaves(f"{key}.{name}" if key else str(name), inner)


def fixed_by(overrides: Sequence[str]) -> Settings:
    """The keys among a plan's that these overrides set."""
    fixed: Settings = {}
    for override in overrides:
        key, _, text = str(override).partition("=")
        if any(f"{known}.".startswith(f"{key}.") for known in DEFAULTS):
            fixed |= {name: value for name, value in _leaves(key, parse_yaml(text, key)) if name in DEFAULTS}
    for key in fixed.keys() & set(SIZES):
        if type(fixed[key]) is not int or fixed[key] < 1:
            raise UserError(f"{key} is {fixed[key]!r:.80}. It must be a whole number, 1 or more.")
    return fixed


def given_keys(sections: JsonObject, fixed: Settings) -> set[str]:
    """Those that a file or an override sets."""
    return {key for key, _ in _leaves("", sections)} | fixed.keys()


def without_layout(given: set[str]) -> Settings:
    """Every given size as 1. Until a plan completes them, some may contradict the others."""
    return {key: 1 for key in SIZES if key in given}


def layout_settings(layout: Layout, prefix: str = "") -> Settings:
    return {f"{prefix}parallel.{name}": size for name, size in asdict(layout).items()}


def as_overrides(settings: Settings, given: set[str]) -> list[str]:
    """A default is left out, unless it replaces something. None has a space or a brace."""
    overrides = []
    for key, value in settings.items():
        replaces = any(f"{other}.".startswith(f"{key}.") for other in given)
        if key not in DEFAULTS or value != DEFAULTS[key] or replaces or key.endswith("parallel.dp"):
            overrides.append(f"{key}={_text(value)}")
    return overrides


def _text(value: object) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_text, value))}]"
    return value if isinstance(value, str) else json.dumps(value)
