"""Block FP8 matrices, stored as such or quantized as they load."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from shoal_kernels.matrix import Fp8Matrix
from shoal_shard.checkpoint.packing import WIDEST_BLOCK, Fp8Form
from shoal_shard.layers.parts import Parts
from shoal_shard.layers.slices import Slice
from shoal_shard.layers.weights.base import Cut, Source, Weight, repeat_scales, widened

FP8 = torch.float8_e4m3fn
LARGEST = torch.finfo(FP8).max


class Fp8Weight(Weight):
    def __init__(self, parts: Parts, form: Fp8Form, cut: Cut) -> None:
        super().__init__(parts, cut)
        self.form = form
        self.block_outputs = math.gcd(WIDEST_BLOCK, form.block_outputs, *cut.row_starts)
        self.block_inputs = cut.inputs_per_scale(form.block_inputs)
        blocks = -(-cut.rows // self.block_outputs), -(-cut.inputs.size // self.block_inputs)
        self.values = parts.parameter(*cut.experts, cut.rows, cut.inputs.size, dtype=FP8)
        self.scales = parts.parameter(*cut.experts, *blocks, dtype=torch.float32)
        self.matrix = parts.kernels.hold(Fp8Matrix(self.values, self.scales, self.block_outputs, self.block_inputs))

    def slices(self, source: Source) -> Iterator[Slice]:
        form, outputs, inputs = self.form, source.outputs, self.cut.inputs
        name, rows = f"{source.name}.weight", source.rows
        values = self.values[source.expert][..., rows, :]
        scale_rows = slice(rows.start // self.block_outputs, -(-rows.stop // self.block_outputs))
        scales = self.scales[source.expert][..., scale_rows, :]
        value_range, step = (-LARGEST, LARGEST), self.cut.dummy_bound / LARGEST
        # So wide that the proof can tell another block's scale from FP8's rounding. Their mean square is step's.
        scale_range = 0.25 * step, 1.6 * step

        def own_scales(stored: Tensor) -> Tensor:
            if form.scales_divide:
                stored = stored.float().reciprocal()
            stored = repeat_scales(stored, -2, outputs, form.block_outputs, self.block_outputs)
            return repeat_scales(stored, -1, inputs, form.block_inputs, self.block_inputs)

        if not form.on_load:
            blocks = outputs.blocks(form.block_outputs), inputs.blocks(form.block_inputs)
            yield Slice(name, (*source.stack, outputs, inputs), values, value_range, dtypes=("F8_E4M3",))
            yield Slice(f"{name}_scale_inv", (*source.stack, *blocks), scales, scale_range, convert=own_scales)
            return

        def own_values(weights: Tensor) -> Tensor:
            blocks = self._in_blocks(weights)
            scaled = blocks.div_(_scales(blocks)).clamp_(-LARGEST, LARGEST).flatten(-2).flatten(-3, -2)
            scaled = scaled.narrow(-2, outputs.start % form.block_outputs, outputs.size)
            return scaled.narrow(-1, inputs.start % form.block_inputs, inputs.size)

        def measure(weights: Tensor) -> Tensor:
            return own_scales(_scales(self._in_blocks(weights))[..., 0, :, 0])

        # Whole blocks are read, so that a block's scale does not depend on how the ranks split it.
        block = (*source.stack, widened(outputs, form.block_outputs), widened(inputs, form.block_inputs))
        yield Slice(name, block, values, value_range, convert=own_values)
        yield Slice(name, block, scales, scale_range, convert=measure)

    def _in_blocks(self, weights: Tensor) -> Tensor:
        """A float32 copy, as [..., output blocks, block_outputs, input blocks, block_inputs]."""
        height, width = self.form.block_outputs, self.form.block_inputs
        padded = functional.pad(weights, (0, -weights.shape[-1] % width, 0, -weights.shape[-2] % height))
        return padded.float().view(*padded.shape[:-2], -1, height, padded.shape[-1] // width, width)


def _scales(blocks: Tensor) -> Tensor:
    return blocks.abs().amax(dim=(-3, -1), keepdim=True).clamp_(min=1e-12) / LARGEST
