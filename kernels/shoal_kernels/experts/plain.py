"""Routing by `topk`, and one small MLP for each expert that has tokens."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal_kernels.interface import Routing
from shoal_kernels.linear import plain as matmul
from shoal_kernels.matrix import Experts, Fp8Matrix, Int4Matrix, Int8Matrix, Matrix, RowMatrix
from shoal_kernels.opaque import opaque
from shoal_kernels.panels import in_rows


def route(x: Tensor, weight: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
    logits = F.linear(x.float(), weight.float())
    scores = logits.sigmoid_() if routing.scoring == "sigmoid" else logits.softmax(1)
    merits = scores if bias is None else scores + bias
    if routing.top_groups < routing.groups:
        grouped = merits.unflatten(1, (routing.groups, -1))
        group_merits = grouped.topk(routing.group_best, dim=2).values.sum(2)
        losers = group_merits.topk(routing.groups - routing.top_groups, dim=1, largest=False).indices
        merits = grouped.scatter(1, losers.unsqueeze(2).expand(-1, -1, grouped.shape[2]), -math.inf).flatten(1)
    ids = merits.topk(routing.top_k, dim=1).indices
    shares = scores.gather(1, ids)
    if routing.renormalize:
        shares /= shares.sum(1, keepdim=True) + 1e-20
    return ids.int(), shares.mul_(routing.scale)


def experts_mlp(x: Tensor, experts: Experts, ids: Tensor, shares: Tensor) -> Tensor:
    gate, up, down = (_flatten(in_rows(matrix)) for matrix in (experts.gate, experts.up, experts.down))
    return _experts_mlp(x, ids, shares, experts.first, *gate, *up, *down)


def workspace_bytes(experts: Experts, top_k: int, tokens: int, dtype: torch.dtype) -> int:
    """One expert may get every token."""
    _, width, hidden = experts.gate.shape
    choosing = 4 * (tokens + experts.total) * hidden + 24 * tokens * experts.total
    sorting = 48 * tokens * top_k
    running = tokens * (8 * hidden + 2 * (hidden + width) * dtype.itemsize)
    unpacking = max(matmul.workspace_bytes(matrix, tokens, dtype) for matrix in (experts.gate, experts.down))
    return max(choosing, sorting + running + unpacking)


def _flatten(matrix: RowMatrix) -> tuple[list[Tensor], list[int]]:
    """An opaque operation takes only tensors and numbers. Their counts tell the forms apart."""
    if isinstance(matrix, Int4Matrix):
        order = [] if matrix.input_groups is None else [matrix.input_groups]
        return [matrix.packed, matrix.scales, matrix.zeros, *order], [matrix.group_size]
    if isinstance(matrix, Fp8Matrix):
        return [matrix.values, matrix.scales], [matrix.block_outputs, matrix.block_inputs]
    if isinstance(matrix, Int8Matrix):
        return [matrix.values, matrix.scales], [matrix.group_size]
    return [matrix], []


def _one_expert(tensors: Sequence[Tensor], sizes: Sequence[int], expert: int) -> Matrix:
    own = [tensor[expert] for tensor in tensors]
    if len(sizes) == 1 and len(own) == 2:
        return Int8Matrix(own[0], own[1], sizes[0])
    if len(sizes) == 1:
        return Int4Matrix(own[0], own[1], own[2], sizes[0], *own[3:])
    return Fp8Matrix(own[0], own[1], *sizes) if sizes else own[0]


@opaque(on_meta=lambda x, *_: x.new_empty(x.shape))
def _experts_mlp(
    x: Tensor,
    ids: Tensor,
    shares: Tensor,
    first: int,
    gate: Sequence[Tensor],
    gate_sizes: Sequence[int],
    up: Sequence[Tensor],
    up_sizes: Sequence[int],
    down: Sequence[Tensor],
    down_sizes: Sequence[int],
) -> Tensor:
    sorted_ids, order = ids.flatten().sort(stable=True)
    chosen, counts = (part.tolist() for part in sorted_ids.unique_consecutive(return_counts=True))
    tokens_by_expert = (order // ids.shape[1]).split_with_sizes(counts)
    shares_by_expert = shares.reshape(-1, 1)[order].split_with_sizes(counts)
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert_id, tokens, own_shares in zip(chosen, tokens_by_expert, shares_by_expert, strict=True):
        if not 0 <= (expert := expert_id - first) < len(gate[0]):
            continue
        rows = x.index_select(0, tokens)
        inner = F.silu(matmul.linear(rows, _one_expert(gate, gate_sizes, expert), None), inplace=True)
        inner *= matmul.linear(rows, _one_expert(up, up_sizes, expert), None)
        total.index_add_(0, tokens, matmul.linear(inner, _one_expert(down, down_sizes, expert), None) * own_shares)
    return total.to(x.dtype)
