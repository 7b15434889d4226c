"""The CPU's kernels: C for a few tokens, and the plain kernels for everything else."""

import ctypes
import hashlib
import logging
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor

from shoal_kernels.attention import plain as attention
from shoal_kernels.cpu.library import BuildError, load_library
from shoal_kernels.cpu.processor import multiplies_bfloat16
from shoal_kernels.interface import AttentionBatch, AttentionShape, Draws, PlannedAttention, QKNorm, SamplingTable
from shoal_kernels.matrix import Matrix
from shoal_kernels.plain import PlainKernels
from shoal_kernels.sampling.plain import sample_with

log = logging.getLogger(__name__)

FEW_TOKENS = 64  # With more, the arithmetic outweighs PyTorch's cost per call.
TRANSPOSED_FROM = 6  # With fewer tokens, a product is bound by memory, and is not worth transposing them for.


class CpuKernels(PlainKernels):
    proof_token_counts: tuple[int, ...] = 1, TRANSPOSED_FROM - 1, 19  # The last is one transposed block and a part.

    def __init__(self, dtype: torch.dtype, cache_folder: Path) -> None:
        self._dtype, self._cache_folder = dtype, cache_folder
        self._at = partial(_address, dtype)
        # PyTorch can use a processor's bfloat16 instructions, which win once the arithmetic counts.
        self._most_multiplied = TRANSPOSED_FROM - 1 if dtype == torch.bfloat16 and multiplies_bfloat16() else FEW_TOKENS

    @cached_property
    def library(self) -> ctypes.CDLL | None:
        """Made on first use, which a memory plan never comes to."""
        try:
            return load_library(self._dtype, self._cache_folder)
        except BuildError as error:
            log.warning(
                "The CPU kernels could not be built, so decoding will be about half as fast. Install gcc, or name a C "
                "compiler with OpenMP in CC, or pass --plain-kernels. The cause: %s",
                error,
            )
            return None

    def identity(self) -> str:
        """Another compiler makes another library."""
        built = self.library and hashlib.sha256(Path(self.library._name).read_bytes()).hexdigest()
        return f"C library {built}"

    def warm_up(self, shape: AttentionShape, cache: Tensor, dtype: torch.dtype) -> None:
        _ = self.library

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        if x.shape[0] > FEW_TOKENS or not self.library:
            return super().rms_norm(x, weight, eps)
        x = x.contiguous()
        out = torch.empty_like(x)
        self.library.add_rms_norm(self._at(x), None, self._at(weight), None, out.data_ptr(), *x.shape, eps)
        return out

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        if x.shape[0] > FEW_TOKENS or not self.library:
            return super().add_rms_norm(x, residual, weight, eps)
        x, residual = x.contiguous(), residual.contiguous()
        out, stream = x.data_ptr(), residual.data_ptr()
        self.library.add_rms_norm(self._at(x), self._at(residual), self._at(weight), stream, out, *x.shape, eps)
        return x, residual

    def swiglu(self, gate_up: Tensor) -> Tensor:
        tokens, both = gate_up.shape
        if tokens > FEW_TOKENS or not self.library:
            return super().swiglu(gate_up)
        out = gate_up.new_empty(tokens, both // 2)
        self.library.swiglu(self._at(gate_up), out.data_ptr(), tokens, both // 2)
        return out

    def linear(self, x: Tensor, matrix: Matrix, bias: Tensor | None) -> Tensor:
        tokens, inputs = x.shape
        if tokens > self._most_multiplied or not isinstance(matrix, Tensor) or not self.library:
            return super().linear(x, matrix, bias)
        outputs = matrix.shape[0]
        out = x.new_empty(tokens, outputs)
        addresses = self._at(x), self._at(matrix), self._at(bias), out.data_ptr()
        if tokens < TRANSPOSED_FROM:
            self.library.linear(*addresses, tokens, outputs, inputs)
        else:
            scratch = x.new_empty(_transposed_floats(tokens, inputs), dtype=torch.float32)
            self.library.linear_transposed(*addresses, scratch.data_ptr(), tokens, outputs, inputs)
        return out

    def linear_workspace_bytes(self, matrix: Matrix, tokens: int, dtype: torch.dtype) -> int:
        transposed_bytes = 4 * _transposed_floats(min(tokens, FEW_TOKENS), matrix.shape[-1])
        # PyTorch's bfloat16 product may hold its sums in float32.
        sums_bytes = 4 * tokens * matrix.shape[-2] if dtype == torch.bfloat16 else 0
        return max(transposed_bytes, sums_bytes + super().linear_workspace_bytes(matrix, tokens, dtype))

    def rope_and_store(
        self, qkv: Tensor, norm: QKNorm | None, cos_sin: Tensor, positions: Tensor, slots: Tensor, cache: Tensor
    ) -> Tensor:
        tokens, width = qkv.shape
        if tokens > FEW_TOKENS or cache.dtype != self._dtype or not self.library:
            return super().rope_and_store(qkv, norm, cos_sin, positions, slots, cache)
        *_, kv_heads, head_dim = cache.shape
        heads = width // head_dim - 2 * kv_heads
        queries = qkv.new_empty(tokens, heads, head_dim)
        weights = (self._at(norm.query_weight), self._at(norm.key_weight)) if norm else (None, None)
        self.library.rope_and_store(
            self._at(qkv), *weights, _address(torch.float32, cos_sin), _address(torch.int32, positions),
            _address(torch.int32, slots), self._at(cache), queries.data_ptr(),
            tokens, heads, kv_heads, head_dim, cache.stride(0), norm.eps if norm else 0,
        )  # fmt: skip
        return queries

    def plan_attention(self, batch: AttentionBatch, shape: AttentionShape, cache: Tensor) -> PlannedAttention:
        if cache.dtype != self._dtype or not (library := self.library):
            return super().plan_attention(batch, shape, cache)
        tree, page_size = batch.tree, cache.shape[2]
        tokens = batch.decode_requests * batch.decode_width
        starts, masks = (tree.starts, tree.masks) if tree else (None, None)
        indices = batch.page_table, batch.rows, batch.kv_lengths, batch.positions, starts
        addresses = (*(_address(torch.int32, each) for each in indices), _address(torch.int64, masks))
        sizes = tokens, batch.decode_width, shape.heads, shape.kv_heads, shape.head_dim, page_size

        def decodes(queries: Tensor, cache: Tensor) -> Tensor:
            queries = queries.contiguous()
            out = torch.empty_like(queries)
            library.attend_decodes(  # Naming `batch` here also keeps the tensors behind `addresses` alive.
                self._at(queries), self._at(cache), *addresses, out.data_ptr(),
                *sizes, batch.page_table.shape[1], cache.stride(0), shape.window or 0, shape.scale,
            )  # fmt: skip
            return out

        return attention.with_chunks(decodes, batch, shape, page_size)

    def sample(self, logits: Tensor, table: SamplingTable, draws: Draws, keep_scores: bool = False) -> Tensor:
        if keep_scores or not (library := self.library):
            return super().sample(logits, table, draws, keep_scores)

        def gumbel_argmax(scores: Tensor, key: Tensor) -> Tensor:
            winner = torch.empty_like(key)
            library.gumbel_argmax(
                _address(torch.float32, scores), _address(torch.int64, key), winner.data_ptr(), len(scores)
            )
            return winner

        return sample_with(gumbel_argmax, logits, table, draws, keep_scores=False)


def _transposed_floats(tokens: int, inputs: int) -> int:
    return -(-tokens // 16) * 16 * inputs


def _address(dtype: torch.dtype, tensor: Tensor | None) -> int | None:
    """C would read any other type or layout as garbage."""
    if tensor is None:
        return None
    if tensor.dtype is not dtype or not tensor.is_contiguous():
        raise TypeError(f"Expected a contiguous tensor of {dtype}, got {tensor.dtype} with strides {tensor.stride()}")
    return tensor.data_ptr()
