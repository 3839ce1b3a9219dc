"""Sparse attention from torch's own operators: a block of queries gathers its latents, for batched matmuls."""

from collections.abc import Iterator

import torch
from torch import Tensor

BLOCK_ELEMENTS = {"cpu": 1 << 22, "cuda": 1 << 27}  # of what a block gathers


def blocks(count: int, elements_each: int, device: torch.device) -> Iterator[slice]:
    size = max(1, BLOCK_ELEMENTS[device.type] // elements_each)
    return (slice(start, start + size) for start in range(0, count, size))


def _gather_and_score(query: Tensor, latents: Tensor, chosen: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    gathered = latents[chosen.clamp(min=0)]
    scores = (query @ gathered.mT).float() * scale
    return gathered, scores.masked_fill_(chosen.unsqueeze(1) < 0, -torch.inf)


class Matmuls:
    def forward(
        self, query: Tensor, latents: Tensor, chosen: Tensor, value: int, scale: float
    ) -> tuple[Tensor, Tensor]:
        out = query.new_empty(*query.shape[:2], value)
        lse = query.new_empty(query.shape[:2], dtype=torch.float32)
        for rows in blocks(len(query), chosen.shape[1] * query.shape[2], query.device):
            gathered, scores = _gather_and_score(query[rows], latents, chosen[rows], scale)
            lse[rows] = scores.logsumexp(-1)
            out[rows] = scores.softmax(-1).to(query.dtype) @ gathered[..., :value]
        return out, lse

    def backward(
        self,
        grad: Tensor,
        query: Tensor,
        latents: Tensor,
        chosen: Tensor,
        out: Tensor,
        lse: Tensor,
        scale: float,
    ) -> tuple[Tensor, Tensor]:
        value = out.shape[-1]
        grad_query, grad_latents = torch.empty_like(query), torch.zeros_like(latents, dtype=torch.float32)
        for rows in blocks(len(query), chosen.shape[1] * query.shape[2], query.device):
            gathered, scores = _gather_and_score(query[rows], latents, chosen[rows], scale)
            weights = scores.sub_(lse[rows].unsqueeze(-1)).exp_()
            mean = (grad[rows].float() * out[rows]).sum(-1, keepdim=True)
            grad_scores = ((grad[rows] @ gathered[..., :value].mT - mean) * weights * scale).to(query.dtype)
            grad_query[rows] = grad_scores @ gathered
            grad_gathered = (grad_scores.mT @ query[rows]).float()
            grad_gathered[..., :value] += weights.to(query.dtype).mT @ grad[rows]
            grad_latents.index_add_(0, chosen[rows].clamp(min=0).flatten(), grad_gathered.flatten(0, 1))
        return grad_query, grad_latents
