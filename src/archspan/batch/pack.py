"""A micro-batch without padding: each prompt once, followed by its responses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from archspan.batch.episode import Episode, Prompt
from archspan.ops.attention import Tree

MASKED = -1  # the source of a token that is outside the loss; its outputs are 0


@dataclass(frozen=True)
class Pack:
    trees: list[Tree]
    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens], or [3, tokens] for three-axis positions
    images: list[tuple[int, Prompt]]  # the prompts that have images, and where each starts
    # One entry for each response token, in the order of the episodes:
    sources: Tensor  # the index of the token whose output predicts it
    targets: Tensor  # its id


def text_positions(prompt: Prompt) -> Tensor:
    return torch.arange(len(prompt.ids))


def _extended(tree: Tree, filler: int) -> Tree:
    """No token sees a later one, so filler can continue the last sequence, and needs no attention call of its own."""
    if not tree.children:
        return Tree(tree.length + filler)
    return Tree(tree.length, (*tree.children[:-1], _extended(tree.children[-1], filler)))


def pack(
    episodes: Sequence[Episode],
    multiple: int = 1,
    positions_of: Callable[[Prompt], Tensor] = text_positions,
    shared_up_to: float = torch.inf,
    score_last: bool = False,
) -> Pack:
    """Lay episodes out in a row. Neighbours with the same Prompt object share it.

    A response's last token predicts nothing, so it is left out, unless `score_last` asks for the
    output at that token alone. The row is filled up to a multiple that the ranks can divide.
    Sequences longer than `shared_up_to` keep a prompt of their own, and their last token, because
    some RoPE scalings make every position depend on the whole length.
    """

    def is_long(episode: Episode) -> bool:
        return len(episode.prompt.ids) + len(episode.response_ids) - episode.overlap > shared_up_to

    families: list[list[Episode]] = []
    for episode in episodes:
        last = families[-1][-1] if families else None
        if last and last.prompt is episode.prompt and not (is_long(last) or is_long(episode)):
            families[-1].append(episode)
        else:
            families.append([episode])

    tokens: list[int] = []
    sources: list[int] = []
    targets: list[int] = []
    trees, positions, images = [], [], []
    for family in families:
        prompt = family[0].prompt
        if prompt.images:
            images.append((len(tokens), prompt))
        tokens += prompt.ids.tolist()
        prompt_end, lengths = len(tokens) - 1, []
        own = positions_of(prompt)
        positions.append(own)
        for episode in family:
            ids = episode.response_ids.tolist()
            fed = (ids if score_last or is_long(episode) else ids[:-1])[episode.overlap :]
            chain = [
                *range(prompt_end - episode.overlap, prompt_end + 1),
                *range(len(tokens), len(tokens) + len(fed)),
            ]
            wanted = zip(chain, episode.response_mask, strict=False)
            sources += chain[-1:] if score_last else [source if kept else MASKED for source, kept in wanted]
            targets += [0] if score_last else ids
            tokens += fed
            positions.append((own.max() + 1 + torch.arange(len(fed))).expand(*own.shape[:-1], -1))
            lengths.append(len(fed))
        trees.append(Tree(len(prompt.ids), tuple(Tree(length) for length in lengths if length)))

    if filler := -len(tokens) % multiple if tokens else multiple:
        tokens += [0] * filler
        positions.append(torch.zeros_like(positions_of(Prompt([0] * filler))))
        trees.append(_extended(trees.pop() if trees else Tree(0), filler))
    as_tensors = (torch.tensor(values, dtype=torch.long) for values in (sources, targets))
    return Pack(trees, torch.tensor(tokens), torch.cat(positions, dim=-1), images, *as_tensors)
