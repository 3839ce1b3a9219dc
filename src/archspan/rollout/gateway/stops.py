"""Sampling up to a stop string. Back ends know only stop tokens, so a turn is drawn in pieces."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

from archspan.batch.episode import Prompt
from archspan.rollout.history import History
from archspan.rollout.request import Completion

FIRST_PIECE = 32
LONGEST_PIECE = 256


async def sample(
    history: History, context: Prompt, limit: int, seed: tuple[int, ...], stop_strings: Sequence[str]
) -> tuple[Completion, str]:
    """Ends with the token that completes a stop string, if there is one, and gives that string too."""
    if not stop_strings:
        return await history.generator.generate(history.request(context, limit, seed)), ""
    drawn = Completion([], [], "length")

    def stop_within(tokens: int) -> str:
        text = history.encoder.decode(drawn.ids[:tokens], special=True)
        return min((stop for stop in stop_strings if stop in text), key=text.index, default="")

    while drawn.finish_reason == "length" and (start := len(drawn.ids)) < limit:
        size = min(max(FIRST_PIECE, start), LONGEST_PIECE, limit - start)
        request = history.request(context.followed_by(drawn.ids), size, (*seed, start))
        if drawn.routes:
            request = replace(request, routes_from=drawn.routes.stop)
        piece = await history.generator.generate(request)
        if not len(piece.ids):  # a server's context is full
            break
        drawn = drawn.joined(piece)
        spoken = len(drawn.ids) - 1 if drawn.finish_reason == "stop" else len(drawn.ids)
        if stop_within(spoken):
            end = bisect_left(range(spoken), True, lo=start, key=lambda tokens: bool(stop_within(tokens)))
            return drawn.cut(end), stop_within(end)
    return drawn, ""
