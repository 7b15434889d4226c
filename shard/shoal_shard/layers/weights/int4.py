"""GPTQ and AWQ matrices, which are repacked into the kernels' one layout as they load."""

from collections.abc import Iterator

import torch
from torch import Tensor

from shoal_kernels.matrix import Int4Matrix
from shoal_shard.checkpoint.packing import Int4Form
from shoal_shard.checkpoint.slices import Slice
from shoal_shard.errors import LaunchError
from shoal_shard.layers.parts import Parts
from shoal_shard.layers.weights.base import Cut, Source, Weight, repeat_scales
from shoal_shard.parallel.split import Share

NIBBLES = 8  # in an int32
_AWQ_NIBBLE_OF_OUTPUT = [0, 4, 1, 5, 2, 6, 3, 7]
_WORDS = ("I32",)


class Int4Weight(Weight):
    def __init__(self, parts: Parts, form: Int4Form, cut: Cut) -> None:
        super().__init__()
        self.form, self.cut = form, cut
        inputs = cut.inputs
        if inputs.size % NIBBLES:
            raise LaunchError(f"{cut.name} would have {inputs.size} inputs on a rank, but int4 packs them in eights.")
        self.group_size = cut.inputs_per_scale(form.group_size or 0)
        self.stored_group_size = form.group_size or inputs.total
        # With act-order, any input may belong to any group.
        self.stored_groups = (Share.whole(inputs.total) if form.act_order else inputs).blocks(self.stored_group_size)
        groups = self.stored_groups.size if form.act_order else -(-inputs.size // self.group_size)
        self.packed = parts.parameter(*cut.experts, cut.rows, inputs.size // NIBBLES, dtype=torch.int32)
        self.scales = parts.parameter(*cut.experts, groups, cut.rows, dtype=torch.float16)
        self.zeros = parts.parameter(*cut.experts, groups, cut.rows, dtype=torch.uint8)
        self.input_groups = parts.parameter(*cut.experts, inputs.size, dtype=torch.int32) if form.act_order else None
        self.matrix = Int4Matrix(self.packed, self.scales, self.zeros, self.group_size, self.input_groups)

    def slices(self, source: Source) -> Iterator[Slice]:
        name, outputs, inputs = source.name, source.outputs, self.cut.inputs
        output_words = outputs.blocks(NIBBLES)
        awq = self.form.method == "awq"

        def repack(words: Tensor) -> Tensor:
            if not awq:
                return words.T
            nibbles = self._unpack_outputs(words, outputs)
            return (nibbles[0::2] | nibbles[1::2] << 4).T.contiguous().view(torch.int32)

        def zeros(words: Tensor) -> Tensor:
            return self._own_groups(self._unpack_outputs(words + self.form.zeros_offset, outputs))

        block = (inputs, output_words) if awq else (inputs.blocks(NIBBLES), outputs)
        target = self.packed[source.expert][source.rows]
        yield Slice(f"{name}.qweight", block, target, (-(2**31), 2**31), dtypes=_WORDS, convert=repack)
        # Dummy zeros of 7 and 8 centre the weights. Any drift would grow with the width, from layer to layer.
        target = self.zeros[source.expert][:, source.rows]
        yield Slice(f"{name}.qzeros", (self.stored_groups, output_words), target, (7, 9), dtypes=_WORDS, convert=zeros)
        target, step = self.scales[source.expert][:, source.rows], self.cut.dummy_bound / 8
        dummy_range = 0.9 * step, 1.1 * step
        yield Slice(f"{name}.scales", (self.stored_groups, outputs), target, dummy_range, convert=self._own_groups)
        if not awq:
            yield self._input_groups(source)

    def _input_groups(self, source: Source) -> Slice:
        ordered = self.input_groups is None
        return Slice(
            f"{source.name}.g_idx",
            (self.cut.inputs,),
            self.packed.new_empty(0) if self.input_groups is None else self.input_groups[source.expert],
            (0, self.stored_groups.total),
            dtypes=("I32", "I64"),
            convert=self._check_in_order if ordered else self._check_in_range,
            optional=ordered,
        )

    def _unpack_outputs(self, words: Tensor, outputs: Share) -> Tensor:
        """Maps [n, words of eight outputs] to [n, outputs] in uint8."""
        pairs = words.contiguous().view(torch.uint8)
        nibbles = torch.stack([pairs & 15, pairs >> 4], dim=2).view(len(words), -1, NIBBLES)
        if self.form.method == "awq":
            nibbles = nibbles[..., _AWQ_NIBBLE_OF_OUTPUT]
        return nibbles.flatten(1).narrow(1, outputs.start % NIBBLES, outputs.size)

    def _own_groups(self, stored: Tensor) -> Tensor:
        if self.form.act_order:
            return stored
        return repeat_scales(stored, 0, self.cut.inputs, self.stored_group_size, self.group_size)

    def _check_in_order(self, groups: Tensor) -> Tensor:
        inputs = torch.arange(self.cut.inputs.start, self.cut.inputs.stop, device=groups.device)
        if (groups != inputs // self.stored_group_size).any():
            raise ValueError("reorders the inputs, so `desc_act` must be true in the config")
        return groups[:0]

    def _check_in_range(self, groups: Tensor) -> Tensor:
        if groups.min() < 0 or groups.max() >= self.stored_groups.total:
            raise ValueError(f"names a group that is not among the {self.stored_groups.total} that have scales")
        return groups
