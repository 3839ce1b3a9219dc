"""transformers' own model, with each router's top-k replaced by given experts."""

import zlib
from dataclasses import dataclass, field
from unittest import mock

import numpy
import torch

UNKNOWN = 255
topk = torch.topk


def paths(episode):
    """For each token of prompt + response, the indices of its sequence, up to itself."""
    prompt_tokens = len(episode.prompt.ids)
    parents = {prompt_tokens + start: parent for start, parent in episode.branches}
    found = []
    for index in range(prompt_tokens + len(episode.response_ids)):
        parent = parents.get(index, index - 1)
        found.append([*(found[parent] if parent >= 0 else []), index])
    return found


def random_routes(episode, layers, chosen, experts, salt=0):
    """A function of each token's context, so episodes agree where they share a prefix. Some are unknown."""
    ids, rows = numpy.concatenate([episode.prompt.ids, episode.response_ids]), []
    for path in paths(episode):
        rng = numpy.random.default_rng([salt, zlib.crc32(ids[path].tobytes())])
        row = rng.random((layers, experts)).argsort(1)[:, :chosen]
        rows.append(numpy.full_like(row, UNKNOWN) if rng.random() < 0.1 else row)
    return numpy.array(rows, numpy.uint8)


@dataclass
class Trace:
    """Of one episode. The routers' values are [tokens that another follows, layers, ...]."""

    logprobs: torch.Tensor
    logits: torch.Tensor
    own: torch.Tensor
    used: torch.Tensor
    is_known: torch.Tensor


@dataclass
class Forcing:
    experts: int
    routes: torch.Tensor | None
    logits: list = field(default_factory=list)
    own: list = field(default_factory=list)
    used: list = field(default_factory=list)

    def topk(self, scores, k, dim=-1, **options):
        values, own = topk(scores, k, dim, **options)
        if scores.shape[1:] != (self.experts,):  # it ranks groups
            return values, own
        used = own
        if self.routes is not None:
            given = self.routes[:, len(self.used)]
            used = torch.where(given == UNKNOWN, own, given)
        self.own.append(own)
        self.used.append(used)
        return scores.gather(1, used), used

    def note_logits(self, module, inputs, output):
        self.logits.append(output[0] if isinstance(output, tuple) else output)


def trace(model, episode, experts):
    """One pass for each whole sequence."""
    ids = torch.tensor([*episode.prompt.ids, *episode.response_ids]).long()
    routes = None if episode.routes is None else torch.from_numpy(episode.routes).long()
    routers = [getattr(own, "proj", own) for own in model.modules() if type(own).__name__.endswith("Router")]
    every = paths(episode)
    followed = {path[-2] for path in every if len(path) > 1}
    logprobs, rows = {}, {}
    for path in (path for path in every if path[-1] not in followed):
        forcing = Forcing(experts, None if routes is None else routes[path])
        hooks = [router.register_forward_hook(forcing.note_logits) for router in routers]
        with mock.patch.object(torch, "topk", forcing.topk):
            predicted = model(ids[None, path], use_cache=False).logits[0].float().log_softmax(-1)
        for hook in hooks:
            hook.remove()
        assert len(forcing.used) == len(routers)
        stacks = [torch.stack(values, 1).unbind() for values in (forcing.logits, forcing.own, forcing.used)]
        for place, value in enumerate(predicted[range(len(path) - 1), ids[path[1:]]].unbind()):
            logprobs[path[place + 1]] = value
            rows[path[place]] = [stack[place] for stack in stacks]
    response = [logprobs.get(index, torch.zeros(())) for index in range(len(episode.prompt.ids), len(ids))]
    logits, own, used = (torch.stack(column) for column in zip(*rows.values(), strict=True))
    is_known = torch.zeros(own.shape[:2], dtype=torch.bool)
    if routes is not None:
        is_known = routes[list(rows), :, 0] != UNKNOWN
    return Trace(torch.stack(response) * torch.tensor(episode.response_mask), logits, own, used, is_known)
