"""Refuses an override that a command would ignore."""

from collections.abc import Sequence

from archspan.config.schema import RunConfig
from archspan.errors import UserError, some
from archspan.trainer.identity import differences


def require_only(allowed: Sequence[str], before: RunConfig, after: RunConfig, command: str) -> None:
    """`allowed` has keys and whole sections."""
    changed = differences(before.model_dump(mode="json"), after.model_dump(mode="json"))
    prefixes = tuple(f"{name}." for name in allowed)
    if ignored := [key for key in changed if not f"{key}.".startswith(prefixes)]:
        raise UserError(
            f"`archspan {command}` works from what the run saved, so it cannot change {some(ignored)}. "
            f"It takes: {', '.join(allowed)}."
        )
