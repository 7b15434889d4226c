"""A mixture of experts over the ranks of a pod.

The ranks form `--ep-size` equal groups. Each group holds a run of the experts, and its ranks split those by width.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from shoal_kernels.interface import Routing
from shoal_kernels.matrix import Experts
from shoal_shard.checkpoint.config import MoeConfig
from shoal_shard.checkpoint.packing import Int4Form
from shoal_shard.config.split import Share, split_experts
from shoal_shard.layers.linear import Projection, Unpacked, locate_projections
from shoal_shard.layers.mlp import GatedMLP
from shoal_shard.layers.parts import Parts
from shoal_shard.layers.slices import Slice, Stored
from shoal_shard.layers.step import Step
from shoal_shard.layers.stream import Normed
from shoal_shard.layers.weights.base import Cut, Source, blank_bias
from shoal_shard.layers.weights.forms import make_weight


@dataclass(frozen=True)
class ExpertNames:
    """Where a family stores the block in a layer, and the parts in the block. `{}` stands for an expert's number."""

    block: str
    router: str
    gate_up_down: tuple[str, str, str]
    fused_block: str = "mlp"  # these two take the place of the first two where the experts are fused
    fused_router: str = "gate"

    def fused(self) -> "ExpertNames":
        both = "experts.gate_up_proj"
        return ExpertNames(self.fused_block, self.fused_router, (both, both, "experts.down_proj"))


class MixtureOfExperts(Stored):
    """Every rank routes every token, to the same end. Each token goes through the `shared` expert as well."""

    def __init__(
        self,
        parts: Parts,
        config: MoeConfig,
        layer_name: str,
        names: ExpertNames,
        width: int,
        routing: Routing,
        *,
        router_bias: str | None = None,
        shared: GatedMLP | None = None,
    ) -> None:
        super().__init__()
        self.parts, self.routing, self.fused = parts, routing, config.fused_experts
        names, count = names.fused() if self.fused else names, config.num_experts
        name = f"{layer_name}.{names.block}"
        router = Projection(f"{name}.{names.router}", Share.whole(count))
        self.router = Unpacked(parts, config.hidden_size, router, usually_packed=False)
        self.bias_name = f"{router.name}.{router_bias}"
        self.bias = parts.parameter(count, dtype=torch.float32) if router_bias else None

        pod, hidden = parts.layout.pod, Share.whole(config.hidden_size)
        self.held, self.inner = split_experts(count, width, pod.size, parts.ep_size, parts.split_unit)[pod.rank]
        self.projections = tuple(locate_projections(name, names.gate_up_down, (self.inner, self.inner, hidden)))
        gate, up, _ = self.projections
        self.stacked, first_name = "{}" not in gate.name, gate.name.format(0)
        form = parts.form_of(first_name)
        if self.stacked and isinstance(form, Int4Form):
            form = None  # The int4 formats have no way to store a stack.
        widening = Cut(first_name, self.inner.size, hidden, (gate.outputs.start, up.outputs.start), (self.held.size,))
        narrowing = Cut(first_name, hidden.size, self.inner, (0,), (self.held.size,))
        self.weights = tuple(make_weight(parts, form, cut) for cut in (widening, widening, narrowing))
        self.registered = nn.ModuleList(self.weights)
        gate_matrix, up_matrix, down_matrix = (weight.matrix for weight in self.weights)
        self.experts = Experts(gate_matrix, up_matrix, down_matrix, self.held.start, count)
        self.shared = shared

    def forward(self, normed: Normed, step: Step) -> Tensor:
        layout = self.parts.layout
        return layout.scatter(self.partial_sum(layout.gather(normed.tensor(), step.counts)), step.counts)

    def partial_sum(self, hidden: Tensor) -> Tensor:
        kernels = self.parts.kernels
        if self.inner.size:
            ids, shares = kernels.route(hidden, self.router.tensor, self.bias, self.routing)
            partial = kernels.experts_mlp(hidden, self.experts, ids, shares)
        else:
            partial = torch.zeros_like(hidden)
        if self.shared is not None and self.shared.inner.size:
            partial += self.shared.partial_sum(hidden)
        return partial

    def slices(self) -> Iterator[Slice]:
        if self.bias is not None:
            yield Slice(self.bias_name, (Share.whole(self.held.total),), self.bias, (-0.005, 0.005))
        for weight, projection in zip(self.weights, self.projections, strict=True):
            if self.stacked:
                source = Source(projection.name, projection.outputs, stack=(self.held,))
                for piece in weight.slices(source):  # A fused stack is a parameter, and not a layer with a `weight`.
                    yield replace(piece, name=piece.name.replace(".weight", "")) if self.fused else piece
                continue
            for expert in range(self.held.total):
                held = self.held.start <= expert < self.held.stop
                name = projection.name.format(expert)
                source = Source(name, projection.outputs, expert=(expert - self.held.start if held else 0,))
                for piece in (*weight.slices(source), *blank_bias(self.parts, source)):
                    yield piece if held else piece.unread()

    def finish(self) -> None:
        for weight in self.weights:
            weight.finish()
