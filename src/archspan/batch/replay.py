"""The experts that a sampler chose, as a pack holds them: [tokens, expert layers, chosen]."""

from collections.abc import Sequence

import numpy

from archspan.batch.episode import Episode
from archspan.batch.routes import unknown_routes
from archspan.errors import RunError


def routes_of(episodes: Sequence[Episode]) -> list[numpy.ndarray] | None:
    """For each episode, a row for each token of its prompt and response. None if no episode has any."""
    found = [episode.routes for episode in episodes]
    first = next((routes for routes in found if routes is not None), None)
    if first is None:
        return None
    filled = []
    for episode, routes in zip(episodes, found, strict=True):
        tokens = len(episode.prompt.ids) + len(episode.response_ids[episode.overlap :])
        if routes is None:
            routes = unknown_routes(tokens, first)
        if routes.shape != (tokens, *first.shape[1:]) or routes.dtype != first.dtype:
            raise RunError(
                f"Row {episode.prompt.row}: its routes are {routes.dtype} {routes.shape}, where "
                f"{first.dtype} {(tokens, *first.shape[1:])} was expected."
            )
        filled.append(routes)
    return filled


def check_routes(routes: numpy.ndarray, layers: int, chosen: int, experts: int) -> None:
    """A server that counts layers in another way, or gives zeros for a token, must not be trained on."""
    if routes.shape[1:] != (layers, chosen):
        raise RunError(
            f"The sampler's routes have {routes.shape[1:]} layers and choices, and the model has {(layers, chosen)}."
        )
    unknown = numpy.iinfo(routes.dtype).max
    # numpy is slow to reduce a short last axis, so these go over one choice at a time.
    columns = numpy.ascontiguousarray(routes.reshape(-1, chosen).T)
    is_known = columns.min(0) != unknown
    if (is_known & (columns.max(0) >= experts)).any():
        raise RunError(f"The sampler's routes name an expert beyond the model's {experts}.")
    if chosen > 1 and (is_known & (columns[0] == columns[1])).any():
        raise RunError("The sampler's routes send a token to one expert twice.")
