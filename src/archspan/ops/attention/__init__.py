"""Attention over a pack of prefix trees, on the fastest kernel that passes its check.

Tensors are [tokens, heads, head_dim]. Keys and values may have fewer heads, and values another head_dim.
Sinks are [heads]: a further score in each of a head's softmaxes, which brings no value. No kernel sees them.
"""

import importlib.util
from functools import partial

import torch
from torch import Tensor

from archspan.ops import forms
from archspan.ops.attention import plan as planning
from archspan.ops.attention.calls import PlannedAttention
from archspan.ops.attention.gpu_kernels import Cudnn, Flash
from archspan.ops.attention.kernel import Kernel, Scoring
from archspan.ops.attention.matmul_kernel import Matmuls, capped, shares
from archspan.ops.attention.plan import Plan
from archspan.ops.attention.trees import Tree, indices, visibility

__all__ = ["Plan", "Scoring", "Tree", "attention", "definition"]

# By the GPU's generation: torch's name for the version, and the module that it needs.
LATER_FLASH = {9: ("FA3", "flash_attn_interface"), 10: ("FA4", "flash_attn.cute")}
FLASH_WIDEST_HEAD = 256
CUDNN_HEAD_DIMS = ((64, 64), (128, 128), (192, 128))  # of keys and of values


def definition(
    query: Tensor, key: Tensor, value: Tensor, plan: Plan, scoring: Scoring, sinks: Tensor | None = None
) -> Tensor:
    seen = visibility(plan.trees, plan.window, plan.images)[indices(plan.spans)].to(query.device)
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    scores = capped(torch.einsum("qhd,khd->hqk", query, key), scoring).masked_fill(~seen, -torch.inf)
    return torch.einsum("hqk,khd->qhd", shares(scores, sinks).to(value.dtype), value)


def attention(
    query: Tensor, key: Tensor, value: Tensor, plan: Plan, scoring: Scoring, sinks: Tensor | None = None
) -> Tensor:
    """`query` holds the tokens of the plan's spans, and `key` and `value` those of the whole pack."""
    query, key, value = (tensor.contiguous() for tensor in (query, key, value))
    fallback: Kernel = Matmuls()
    kernel = forms.choose(
        "attention",
        (query.dtype, query.shape[1:], value.shape[1:], scoring, plan.window is None),
        query.device,
        partial(_kernels, query, value, scoring),
        partial(_check, query, value, scoring, plan.window is not None),
        fallback,
        "matmuls",
    )
    return PlannedAttention.apply(query, key, value, plan, scoring, kernel, sinks)


def _kernels(query: Tensor, value: Tensor, scoring: Scoring) -> dict[str, Kernel]:
    """Those that claim to take these inputs, fastest first."""
    if query.is_cpu or query.dtype != torch.bfloat16 or scoring.cap:
        return {}
    generation, _ = torch.cuda.get_device_capability(query.device)
    head_dims = query.shape[-1], value.shape[-1]
    kernels: dict[str, Kernel] = {}
    if generation < 8 or max(head_dims) > FLASH_WIDEST_HEAD:
        return kernels
    if generation in LATER_FLASH:
        version, module = LATER_FLASH[generation]
        # Activating it again would also put it behind the signature for which it was wrong.
        if _is_installed(module) and not forms.has_given_way("attention", version):
            kernels[version] = _LaterFlash(version)
    if generation in (9, 10) and head_dims in CUDNN_HEAD_DIMS:
        kernels["cuDNN"] = Cudnn()
    return kernels | {"flash": Flash()}


def _is_installed(module: str) -> bool:
    return all(importlib.util.find_spec(name) for name in (module.partition(".")[0], module))


class _LaterFlash(Flash):
    def __init__(self, version: str) -> None:
        self.version = version


def _check(query: Tensor, value: Tensor, scoring: Scoring, has_window: bool, kernel: Kernel) -> None:
    if not isinstance(kernel, _LaterFlash):
        _compare(query, value, scoring, has_window, kernel)
        return
    # torch puts it behind its flash operators for the whole process, so earlier checks end with it.
    torch.nn.attention.activate_flash_attention_impl(kernel.version)
    try:
        _compare(query, value, scoring, has_window, kernel)
    except Exception:
        torch.nn.attention.restore_flash_attention_impl()
        forms.forget("attention")
        raise


def _compare(query: Tensor, value: Tensor, scoring: Scoring, has_window: bool, kernel: Kernel) -> None:
    """On every kind of call that a plan makes, with lengths that fill no kernel's tiles."""
    branches = Tree(40, (Tree(9), Tree(1), Tree(70)))
    trees = [Tree(70, (Tree(100), branches, Tree(5))), Tree(33)]
    plans = [
        Plan(trees, None, query.device),
        Plan(trees, None, query.device, [range(20, 90), range(200, 300)]),
        Plan(trees, None, query.device, images=[range(10, 47), range(50, 52)]),
    ]
    if has_window:
        plans.append(Plan(trees, 50, query.device))
    if kernel.takes_dense:
        first = planning.DENSE_KEYS + 5
        last = first + planning.DENSE_QUERIES + 3
        plans.append(Plan([Tree(last)], None, query.device, [range(first, last)]))
    for plan in plans:
        queries, keys = sum(map(len, plan.spans)), sum(tree.size for tree in plan.trees)
        key_heads = min(2, value.shape[1])  # the definition holds all scores
        heads = key_heads * query.shape[1] // value.shape[1]
        shapes = (
            (queries, heads, query.shape[2]),
            (keys, key_heads, query.shape[2]),
            (keys, key_heads, value.shape[2]),
        )
        inputs = forms.random_tensors(shapes, query.dtype, query.device)
        inputs[0] /= scoring.scale * query.shape[2] ** 0.5  # so that scores are near 1, whatever the scale
        forms.require_same_function(
            lambda *tensors, plan=plan: PlannedAttention.apply(*tensors, plan, scoring, kernel),
            partial(definition, plan=plan, scoring=scoring),
            inputs,
        )
