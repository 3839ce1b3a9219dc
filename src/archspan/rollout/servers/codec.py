"""From a request to a server's call, and from its reply to a checked answer."""

import base64
import io
from functools import lru_cache

from archspan.batch.episode import Prompt
from archspan.errors import RunError
from archspan.rollout.request import Request
from archspan.rollout.servers.dialects import Call
from archspan.rollout.servers.endpoint import Endpoint
from archspan.rollout.servers.generation import Answer, Generation
from archspan.types import JsonValue


def encode(dialect: Generation, request: Request, sampled_ids: list[int], banned_ids: list[int]) -> Call:
    """The server goes on after `sampled_ids`."""
    prompt = request.prompt
    return dialect.generate(request, prompt.ids_with_marks() + sampled_ids, _data_urls(prompt), banned_ids)


def decode(
    dialect: Generation, request: Request, sampled_ids: list[int], endpoint: Endpoint, reply: JsonValue
) -> Answer:
    try:
        answer = dialect.read(reply)
    except (KeyError, TypeError, ValueError, IndexError):
        raise RunError(f"{endpoint.url} gave an answer that cannot be read: {reply!r:.300}") from None
    if len(answer.ids) != len(answer.logprobs) or len(answer.ids) > request.max_new_tokens:
        raise RunError(f"{endpoint.url} gave {len(answer.ids)} tokens with {len(answer.logprobs)} log-probs.")
    prompt_tokens = len(request.prompt.ids) + len(sampled_ids)
    if answer.ids and answer.prompt_tokens != prompt_tokens:
        raise RunError(
            f"The server made {answer.prompt_tokens} tokens of row {request.prompt.row}, and we made "
            f"{prompt_tokens}. Give it the image settings of data.processor_kwargs."
        )
    return answer


@lru_cache(maxsize=8)  # a group's requests follow one another
def _data_urls(prompt: Prompt) -> list[str]:
    urls = []
    for picture in prompt.pictures:
        png = io.BytesIO()
        picture.save(png, "PNG", compress_level=1)
        urls.append(f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}")
    return urls
