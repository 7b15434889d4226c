"""A mixture of experts over the ranks of a pod.

The ranks form `--ep-size` equal teams. Each team holds a run of the experts, and its ranks split those by width.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from shoal_kernels.interface import Routing
from shoal_kernels.matrix import Experts
from shoal_shard.checkpoint.config import ModelConfig
from shoal_shard.checkpoint.packing import Fp8Form
from shoal_shard.config.split import Share, split_experts
from shoal_shard.layers.linear import Projection, Unpacked
from shoal_shard.layers.mlp import GatedMLP
from shoal_shard.layers.parts import Parts
from shoal_shard.layers.slices import Slice, Stored
from shoal_shard.layers.weights.base import Cut, Source, blank_bias
from shoal_shard.layers.weights.forms import make_weight


@dataclass(frozen=True)
class ExpertNames:
    """Where a family stores the block in a layer, and the parts in the block. `{}` stands for an expert's number."""

    block: str = "mlp"
    router: str = "gate"
    gate: str = "experts.{}.gate_proj"
    up: str = "experts.{}.up_proj"  # with the name of `gate`, it is the second half of that tensor's outputs
    down: str = "experts.{}.down_proj"
    fused_block: str = "mlp"  # these two take the place of the first two where the experts are fused
    fused_router: str = "gate"

    def fused(self) -> "ExpertNames":
        both = "experts.gate_up_proj"
        return ExpertNames(self.fused_block, self.fused_router, both, both, "experts.down_proj")

    @property
    def stacked(self) -> bool:
        return "{}" not in self.gate


class MixtureOfExperts(Stored):
    """Returns this rank's partial sum, which the decoder reduces. Every rank routes every token, to the same end."""

    def __init__(self, parts: Parts, config: ModelConfig, layer_name: str, names: ExpertNames) -> None:
        super().__init__()
        sizes = config.experts
        assert sizes is not None
        names = names.fused() if sizes.fused else names
        name = f"{layer_name}.{names.block}"
        self.parts, self.name, self.stacked, self.fused = parts, name, names.stacked, sizes.fused
        self.routing = Routing(
            sizes.top_k,
            sizes.scoring,
            sizes.renormalize,
            sizes.scale * config.multipliers.residual,
            sizes.groups,
            sizes.top_groups,
            sizes.group_best,
        )
        router = Projection(f"{name}.{names.router}", Share.whole(sizes.count))
        self.router = Unpacked(parts, config.hidden_size, router, usually_packed=False)
        self.bias_name = f"{router.name}.e_score_correction_bias"
        self.bias = parts.parameter(sizes.count, dtype=torch.float32) if sizes.biased else None

        pod, hidden = parts.layout.pod, Share.whole(config.hidden_size)
        shares = split_experts(sizes.count, sizes.width, pod.size, parts.ep_size, parts.split_unit)
        self.held, self.inner = shares[pod.rank]
        gate = up = inner = self.inner
        if names.gate == names.up:
            gate, up = (Share(inner.start + skip, inner.stop + skip, 2 * inner.total) for skip in (0, inner.total))
        self.projections = Projection(names.gate, gate), Projection(names.up, up), Projection(names.down, hidden)

        first_name = f"{name}.{names.gate.format(0)}"
        form = parts.form_of(first_name)
        if names.stacked and not isinstance(form, Fp8Form):
            form = None  # The int4 formats have no way to store a stack.
        widening = Cut(first_name, inner.size, hidden, (gate.start, up.start), (self.held.size,))
        narrowing = Cut(first_name, hidden.size, inner, (0,), (self.held.size,))
        self.weights = tuple(make_weight(parts, form, cut) for cut in (widening, widening, narrowing))
        self.registered = nn.ModuleList(self.weights)
        gate_matrix, up_matrix, down_matrix = (weight.matrix for weight in self.weights)
        self.experts = Experts(gate_matrix, up_matrix, down_matrix, self.held.start, sizes.count)

        self.shared = None
        if sizes.shared_width:
            self.shared = GatedMLP(
                parts, f"{name}.shared_experts", hidden.size, sizes.shared_width, bias=config.mlp_bias
            )

    def forward(self, hidden: Tensor) -> Tensor:
        kernels = self.parts.kernels
        if self.inner.size:
            ids, shares = kernels.route(hidden, self.router.tensor, self.bias, self.routing)
            partial = kernels.experts_mlp(hidden, self.experts, ids, shares)
        else:
            partial = torch.zeros_like(hidden)
        if self.shared is not None and self.shared.inner.size:
            partial += self.shared.forward(hidden)
        return partial

    def slices(self) -> Iterator[Slice]:
        if self.bias is not None:
            yield Slice(self.bias_name, (Share.whole(self.held.total),), self.bias, (-0.005, 0.005))
        for weight, projection in zip(self.weights, self.projections, strict=True):
            if self.stacked:
                source = Source(f"{self.name}.{projection.name}", projection.outputs, stack=(self.held,))
                for piece in weight.slices(source):  # A fused stack is a parameter, and not a layer with a `weight`.
                    yield replace(piece, name=piece.name.replace(".weight", "")) if self.fused else piece
                continue
            for expert in range(self.held.total):
                held = self.held.start <= expert < self.held.stop
                name = f"{self.name}.{projection.name.format(expert)}"
                source = Source(name, projection.outputs, expert=(expert - self.held.start if held else 0,))
                for piece in (*weight.slices(source), *blank_bias(self.parts, source)):
                    yield piece if held else piece.unread()
