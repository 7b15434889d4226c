"""What one rank needs, read off its model on the meta device. The steps sized here are those of `engine/stages.py`."""

from dataclasses import replace
from functools import cache, partial

import torch

from shoal.limits import MAX_TOP_LOGPROBS
from shoal_kernels.interface import WorkLimits
from shoal_shard.checkpoint.config import ModelConfig
from shoal_shard.config.capacity import Capacity, resolve_capacity
from shoal_shard.config.settings import EngineSettings
from shoal_shard.config.traits import DeviceTraits
from shoal_shard.device.groups import choose_groups, token_bytes
from shoal_shard.engine.backend import Backend
from shoal_shard.engine.scores import SCORED_AT_ONCE
from shoal_shard.engine.tuning_table import UNTUNED, Tuning
from shoal_shard.layers.cache import attention_shapes, paged
from shoal_shard.layers.parts import Parts
from shoal_shard.memory.plan import Footprint
from shoal_shard.models.draft import DraftCheckpoint
from shoal_shard.models.registry import build_model
from shoal_shard.parallel.group import Group, Layout
from shoal_shard.proof.trials import Samples, proof_bytes
from shoal_shard.scheduler.rows import RowLayout

_TOKEN_INDEX_BYTES = 64  # each token's row, position, slot and id, and the temporaries that derive them
TELLING_LAYERS = 4  # enough to meet every kind of layer


def meta_parts(
    settings: EngineSettings, config: ModelConfig, layout: Layout, backend: Backend, tuning: Tuning = UNTUNED
) -> Parts:
    dtype, kernels = getattr(torch, backend.dtype(settings, config)), backend.kernels(settings, config, tuning)
    positions = resolve_capacity(
        settings, settings.limits.context_within(config.max_context), backend.traits
    ).row_length
    flags = settings.topology.ep_size, settings.precision.quantization, settings.precision.kv_cache_dtype
    return Parts(kernels, layout, dtype, torch.device("meta"), positions, *flags)


class RankSizer:
    """Sizes one rank for any capacity up to the context of `parts`."""

    def __init__(self, config: ModelConfig, draft: DraftCheckpoint | None, parts: Parts, traits: DeviceTraits) -> None:
        self._config, self._parts, self._traits = config, parts, traits
        self._model = build_model(config, parts)
        self._models = [self._model, draft.build(parts, self._model)] if draft else [self._model]
        self._paged = [layer for model in self._models for layer in paged(model.caches)]
        self.windows = choose_groups(self._paged, parts.context_length)
        self._kv_token_bytes = cache(partial(token_bytes, self._paged))
        self._samples = Samples(self._models)
        self._weight_bytes = [model.weight_bytes for model in self._models]
        self._pod_shards = parts.layout.pod.size // parts.layout.shard.size
        self._layer_bytes = cache(self._model.activation_bytes)  # It walks every layer, and a search asks often.
        sizes = [parameter.nbytes for parameter in {each for model in self._models for each in model.parameters()}]
        segment_bytes = traits.allowances.segment_bytes
        self._rounding_bytes = sum(-size % segment_bytes for size in sizes if size > segment_bytes // 2)

    def footprint(self, capacity: Capacity) -> Footprint:
        rows, table_entries = capacity.running_requests, RowLayout(capacity).size
        kv_token_bytes = self._kv_token_bytes(capacity.windows)
        # With a cached prefix, one step can admit every row at full length: an index, in two widths, and a value.
        upload_bytes = 16 * table_entries
        activation_bytes = upload_bytes + max(
            self._step_bytes(capacity, capacity.step_tokens, rows), self._scoring_bytes(capacity)
        )
        workspace_bytes = self._workspace_bytes(capacity, capacity.step_tokens, rows)
        # Blocks that one stage frees do not always suit the next.
        slack_bytes = activation_bytes // 2
        workspace_bytes += self._traits.allowances.library_bytes
        slack_bytes += self._rounding_bytes + self._traits.allowances.open_segments_bytes
        buffer_bytes = 4 * (table_entries + capacity.draws * (self._config.vocab_size + 5))
        if capacity.token_buckets:
            shape, tokens = self._paged[0].attention, capacity.token_buckets[-1]
            latent = shape.latent
            widths = latent.key_dim + latent.rotary_dim + latent.value_dim if latent else 2 * shape.head_dim
            buffer_bytes += self._hidden_bytes(tokens) + 4 * (3 + len(capacity.windows)) * (tokens + 3)
            buffer_bytes += tokens * shape.heads * widths * self._parts.dtype.itemsize
        if capacity.drafts:
            buffer_bytes += self._hidden_bytes(capacity.step_tokens + rows + 1) + _tree_bytes(capacity, rows)
        graph_bytes = self._graph_bytes(capacity) if self._traits.device_graphs and capacity.buckets else 0
        if self._traits.own_memory:
            # The proof borrows the room of what is made after it. Only a launch with very small steps has too little.
            room_bytes = buffer_bytes + graph_bytes + activation_bytes
            slack_bytes += max(0, proof_bytes(self._samples, self._parts, capacity) - room_bytes)
        return Footprint(
            weight_bytes=self._weight_bytes[0],
            draft_weight_bytes=sum(self._weight_bytes[1:]),
            buffer_bytes=buffer_bytes + capacity.page_size * kv_token_bytes,
            graph_bytes=graph_bytes,
            activation_bytes=activation_bytes,
            workspace_bytes=workspace_bytes,
            slack_bytes=slack_bytes,
            kv_token_bytes=kv_token_bytes,
        )

    def _hidden_bytes(self, tokens: int) -> int:
        return tokens * self._config.hidden_size * self._parts.dtype.itemsize

    def _step_bytes(self, capacity: Capacity, tokens: int, rows: int) -> int:
        """The largest of a step's stages."""
        draws, pod_shards = rows * capacity.width, self._pod_shards
        stages = [self._hidden_bytes(tokens + draws) + self._model.logits_bytes(draws)]
        stages.append(self._layer_bytes(tokens, tokens * pod_shards))
        if drafts := capacity.drafts:
            stages.append(
                rows * capacity.most_new_tokens * token_bytes(paged(self._model.caches), (None,)) * (drafts.topk > 1)
            )
            for model in self._models[1:]:
                beam, most = rows * drafts.topk, max(tokens, rows * drafts.topk)
                # The catch-up runs while the log-probabilities of every draw may be held.
                held_bytes = 4 * draws * self._config.vocab_size + self._hidden_bytes(3 * beam)
                drawing_bytes = model.logits_bytes(beam) + 2 * 4 * beam * self._config.vocab_size
                stages.append(held_bytes + max(model.activation_bytes(most, most * pod_shards), drawing_bytes))
        return tokens * _TOKEN_INDEX_BYTES + _tree_bytes(capacity, rows) + max(stages)

    def _scoring_bytes(self, capacity: Capacity) -> int:
        """The hidden states stay alive while a piece of a prompt, and then every draw, gets its log-probabilities."""
        tokens, piece = capacity.step_tokens, min(SCORED_AT_ONCE, capacity.prefill_tokens)
        row_bytes = 2 * 4 * self._config.vocab_size  # a float32 copy of the logits, and their log-softmax
        prompt_bytes = self._hidden_bytes(piece) + self._model.logits_bytes(piece) + piece * row_bytes
        score_bytes = 3 * 4 * (1 + 2 * MAX_TOP_LOGPROBS)  # as found, as rows, and joined
        held_bytes = self._hidden_bytes(tokens) + tokens * (_TOKEN_INDEX_BYTES + score_bytes)
        return held_bytes + max(prompt_bytes, capacity.draws * row_bytes)

    def _workspace_bytes(self, capacity: Capacity, tokens: int, rows: int) -> int:
        draws = rows * max(capacity.width, capacity.drafts.topk if capacity.drafts else 1)
        limits = WorkLimits(
            self._parts.dtype, capacity.row_length, max(tokens, draws), draws, draws, self._config.vocab_size
        )
        shapes = attention_shapes(self._paged)
        return sum(self._parts.kernels.workspace_bytes(shape, limits) for shape in shapes)

    def _graph_bytes(self, capacity: Capacity) -> int:
        """The graphs share one private pool, which the largest of them sizes. Pieces are counted as if they did not."""
        rows = capacity.buckets[-1]
        tokens = rows * capacity.width
        pool_bytes = self._step_bytes(capacity, tokens, rows) + self._workspace_bytes(capacity, tokens, rows)
        draft_passes = capacity.most_new_tokens * sum(len(model.caches) for model in self._models[1:])
        layers = self._config.layers + draft_passes
        if capacity.token_buckets:
            pool_bytes += self._layer_bytes(capacity.token_buckets[-1], capacity.token_buckets[-1] * self._pod_shards)
        allowed = self._traits.allowances
        piece_bytes = len(capacity.token_buckets) * (self._config.layers + 1) * allowed.piece_bytes
        return (
            pool_bytes
            + piece_bytes
            + len(capacity.buckets) * (allowed.graph_bytes + layers * allowed.graph_layer_bytes)
        )


def _tree_bytes(capacity: Capacity, rows: int) -> int:
    """The paths of every candidate, and a few tensors of their size."""
    drafts = capacity.drafts
    return 6 * 8 * rows * drafts.steps * (1 + drafts.steps * drafts.topk**2) if drafts else 0


def size_ranks(
    settings: EngineSettings,
    config: ModelConfig,
    draft: DraftCheckpoint | None,
    backend: Backend,
    tuning: Tuning = UNTUNED,
) -> list[RankSizer]:
    """A sizer for every rank. Ranks whose first layers have the same shapes share one, which saves building each."""
    first_layers = replace(config, layers=min(config.layers, TELLING_LAYERS))
    by_split: dict[tuple[torch.Size, ...], RankSizer] = {}
    sizers = []
    for rank in range(settings.topology.ranks):
        layout = Layout(
            Group(rank % settings.topology.shard_ranks, settings.topology.shard_ranks),
            Group(rank, settings.topology.tp),
        )
        parts = meta_parts(settings, config, layout, backend, tuning)
        target = build_model(first_layers, parts)
        models = [target, draft.build(parts, target)] if draft else [target]
        shapes = tuple(parameter.shape for model in models for parameter in model.parameters())
        if shapes not in by_split:
            by_split[shapes] = RankSizer(config, draft, parts, backend.traits)
        sizers.append(by_split[shapes])
    return sizers
