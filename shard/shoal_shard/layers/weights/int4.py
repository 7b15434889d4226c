"""GPTQ and AWQ matrices, which are repacked into the kernels' one layout as they load."""

from collections.abc import Iterator

import torch
from torch import Tensor

from shoal_kernels.matrix import Int4Matrix, Matrix
from shoal_shard.checkpoint.packing import Int4Form
from shoal_shard.config.split import Share
from shoal_shard.errors import LaunchError
from shoal_shard.layers.parts import Parts
from shoal_shard.layers.slices import Slice
from shoal_shard.layers.weights.base import Cut, Source, Weight, repeat_scales

NIBBLES = 8  # in an int32
_AWQ_NIBBLE_OF_OUTPUT = [0, 4, 1, 5, 2, 6, 3, 7]
_WORDS = ("I32",)
_SORTED_AT_ONCE = 1 << 20  # weights, each of which takes some 12 bytes meanwhile


class Int4Weight(Weight):
    """With act-order, any input may belong to any group. Where it can, this sorts the inputs by group once they are
    loaded. Kernels then reorder the activations, and need not look up a scale and a zero for every weight."""

    def __init__(self, parts: Parts, form: Int4Form, cut: Cut) -> None:
        super().__init__(parts, cut)
        self.form = form
        inputs = cut.inputs
        if inputs.size % NIBBLES:
            raise LaunchError(f"{cut.name} would have {inputs.size} inputs on a rank, but int4 packs them in eights.")
        self.group_size = cut.inputs_per_scale(form.group_size or 0)
        self.stored_group_size = form.group_size or inputs.total
        # A share of the inputs has only a part of each group, and experts would each need the activations reordered.
        self.sorts = form.act_order and inputs.size == inputs.total and not cut.experts
        self.scattered = form.act_order and not self.sorts
        self._uneven_groups = False
        self.stored_groups = (Share.whole(inputs.total) if self.scattered else inputs).blocks(self.stored_group_size)
        groups = self.stored_groups.size if self.scattered else -(-inputs.size // self.group_size)
        self.packed = parts.parameter(*cut.experts, cut.rows, inputs.size // NIBBLES, dtype=torch.int32)
        self.scales = parts.parameter(*cut.experts, groups, cut.rows, dtype=torch.float16)
        self.zeros = parts.parameter(*cut.experts, groups, cut.rows, dtype=torch.uint8)
        self.input_groups = parts.parameter(*cut.experts, inputs.size, dtype=torch.int32) if form.act_order else None
        self.matrix = self._matrix(is_sorted=self.sorts)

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

    def finish(self) -> None:
        if self.sorts:
            groups = self.input_groups
            assert groups is not None
            self.matrix = self._matrix(is_sorted=not self._uneven_groups)
            if self._uneven_groups:
                groups.mul_(self.stored_group_size // self.group_size)  # The scales were repeated for sorted inputs.
            else:
                _reorder_inputs(self.packed, groups.copy_(groups.argsort(stable=True)))
        super().finish()

    def _matrix(self, *, is_sorted: bool) -> Matrix:
        groups, order = (None, self.input_groups) if is_sorted else (self.input_groups, None)
        return self.kernels.hold(Int4Matrix(self.packed, self.scales, self.zeros, self.group_size, groups, order))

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
        if self.scattered:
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
        if self.sorts:  # GPTQ fills every group but the last, though the format does not require it.
            in_order = torch.arange(len(groups), device=groups.device) // self.stored_group_size
            self._uneven_groups = bool((groups.sort().values != in_order).any())
        return groups


def _reorder_inputs(packed: Tensor, order: Tensor) -> None:
    """In place, column k gets the nibbles of column order[k]."""
    sources, shifts = order // NIBBLES, 4 * (order % NIBBLES)
    for rows in packed.split(max(1, _SORTED_AT_ONCE // len(order))):
        nibbles = rows.index_select(1, sources).bitwise_right_shift_(shifts).bitwise_and_(15).to(torch.uint8)
        rows.copy_((nibbles[:, 0::2] | nibbles[:, 1::2] << 4).view(torch.int32))
