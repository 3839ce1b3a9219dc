"""Chooses each query's keys. A score is a weighted sum, over the indexer's heads, of ReLU(query . key).

No gradient passes through a choice.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from archspan.ops import forms
from archspan.ops.attention.paged.contexts import Context
from archspan.ops.attention.sparse.matmul_kernel import blocks
from archspan.ops.attention.trees import Tree, nodes

Score = Callable[[Tensor, Tensor, Tensor, Context], Tensor]


def definition(query: Tensor, weights: Tensor, keys: Tensor, context: Context) -> Tensor:
    """The scores, as [sequences, queries, keys], and -inf where a key is unseen.

    `query` is [sequences, queries, heads, head_dim]. The model's positive scales change no choice, and are left out.
    """
    by_head = (query.float().flatten(1, 2) @ keys[context.rows].float().mT).relu_()
    scores = (weights.float().unsqueeze(2) @ by_head.unflatten(1, query.shape[1:3])).squeeze(2)
    places = torch.arange(context.rows.shape[1], device=query.device)
    return scores.masked_fill_(places >= context.counts.unsqueeze(-1), -torch.inf)


@torch.no_grad()
def choose_keys(
    query: Tensor, weights: Tensor, keys: Tensor, contexts: Iterable[Context], count: int
) -> Tensor:
    """[tokens, count]: the rows of `keys` that score best for each query, in any order, and -1 for none.

    `query` is [tokens, heads, head_dim], and `weights` is [tokens, heads].
    """
    fallback: Score = definition
    score = forms.choose(
        "index scores",
        (query.dtype, query.shape[1:]),
        query.device,
        partial(_forms, query.device),
        partial(check, query),
        fallback,
    )
    chosen = torch.full((len(query), count), -1, dtype=torch.int32, device=query.device)
    start = 0
    for context in contexts:
        tokens = slice(start, start + context.counts.numel())
        own = (tensor[tokens].unflatten(0, context.counts.shape) for tensor in (chosen, query, weights))
        _choose_(score, keys, context, *own)
        start = tokens.stop
    return chosen


def _choose_(
    score: Score, keys: Tensor, context: Context, chosen: Tensor, query: Tensor, weights: Tensor
) -> None:
    (sequences, queries, heads, head_dim), device = query.shape, query.device
    length, count = context.rows.shape[1], chosen.shape[-1]
    if length <= count:
        is_seen = torch.arange(length, device=device) < context.counts.unsqueeze(-1)
        chosen[..., :length] = torch.where(is_seen, context.rows.unsqueeze(1), -1)
        return
    # The definition holds the gathered keys and each head's scores, and a kernel only the sums.
    per_sequence, per_query = (length * head_dim, length * heads) if score is definition else (0, 2 * length)
    for some in blocks(sequences, per_sequence + queries * per_query, device):
        for block in blocks(queries, per_query, device):
            # A context's queries are consecutive, so each later one accounts for a key that this block cannot see.
            seen = max(count, length - max(0, queries - block.stop))
            rows, counts = context.rows[some, :seen], context.counts[some, block]
            scores = score(query[some, block], weights[some, block], keys, Context(rows, counts))
            places = scores.topk(count, sorted=False).indices
            best = rows.gather(1, places.flatten(1)).view_as(places)
            chosen[some, block] = torch.where(places < counts.unsqueeze(-1), best, -1)


def pack_contexts(trees: Sequence[Tree], spans: Sequence[range], device: torch.device) -> Iterator[Context]:
    """For the tokens in `spans`, each of which sees its ancestors and itself."""
    all_nodes = list(nodes(trees))
    rows = torch.arange(all_nodes[-1].tokens.stop, dtype=torch.int32, device=device)
    for span in spans:
        for node in all_nodes:
            start, stop = max(node.start, span.start), min(node.tokens.stop, span.stop)
            if start < stop:
                runs = [rows[run.start : run.stop] for run in (*node.ancestors, range(node.start, stop))]
                yield Context.of_sequence(torch.cat(runs), stop - start)


def _forms(device: torch.device) -> dict[str, Score]:
    if device.type != "cuda":
        return {}
    from archspan.ops.attention.sparse.launches import index_scores

    return {"Triton": index_scores}


def check(like: Tensor, score: Score) -> None:
    """On a chunk of one sequence, and on a query each of several."""
    heads, head_dim = like.shape[1:]
    rows = torch.randperm(300, generator=torch.Generator().manual_seed(0)).int().to(like.device)
    lengths = torch.tensor([[1], [150]], device=like.device)
    for context in (Context.of_sequence(rows[:137], 35), Context(rows.view(2, -1), lengths)):
        shapes = [(*context.counts.shape, heads, head_dim), (*context.counts.shape, heads), (300, head_dim)]
        query, weights, keys = forms.random_tensors(shapes, like.dtype, like.device)
        found, expected = score(query, weights, keys, context), definition(query, weights, keys, context)
        if not torch.equal(found.isneginf(), expected.isneginf()):
            raise forms.Mismatch("it sees other keys")
        # Products of bfloat16 numbers are exact, and both add them in float32.
        finite = [scores.masked_fill(expected.isneginf(), 0) for scores in (found, expected)]
        forms.require_close(finite[:1], finite[1:], torch.float32)
