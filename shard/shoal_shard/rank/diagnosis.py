"""The proof without a server, for `shoal doctor --kernels`."""

from dataclasses import replace
from itertools import product

import torch

from shoal_shard.checkpoint.config import read_config
from shoal_shard.checkpoint.locate import locate
from shoal_shard.config.settings import EngineSettings
from shoal_shard.engine.backend import backend_for
from shoal_shard.memory.footprint import TELLING_LAYERS
from shoal_shard.models.draft import find_draft
from shoal_shard.parallel.world import choose_device
from shoal_shard.preflight.findings import enforce
from shoal_shard.preflight.rank import check_device
from shoal_shard.proof.findings import ProofError, Result
from shoal_shard.rank.compiling import use_kernel_cache
from shoal_shard.rank.kernel_choice import agree_on_tuning
from shoal_shard.rank.startup import Tryout
from shoal_shard.rank.tryout import lone_world, try_out


@torch.inference_mode()
def prove_node(settings: EngineSettings) -> list[Result]:
    """Each of this node's ranks in turn, on its own card and with its share of the first layers."""
    use_kernel_cache()
    folder = locate(settings.model.model_path, weights=False, revision=settings.model.revision)
    config, results = read_config(folder), []
    for replica, rank in product(range(settings.topology.replicas), settings.topology.local_ranks):
        device = choose_device(settings.topology, rank, replica)
        enforce(check_device(settings.kernels, device, backend_for(device).dtype(settings, config)))
        tuning = agree_on_tuning(
            settings, config, find_draft(settings, config), lone_world(settings.topology, 0, device)
        )
        own = settings
        if rank % settings.topology.shard_ranks:
            # By itself such a rank embeds every token as zeros, which any graph would get right.
            own = settings.with_flags(
                disable_cuda_graph=True,
                enable_piecewise_cuda_graph=None,
                piecewise_cuda_graph_max_tokens=None,
            )
            tuning = replace(tuning, options=tuning.options - {"piecewise-cuda-graph"})
        try:
            world = lone_world(settings.topology, rank, device)
            results += try_out(own, folder, world, Tryout(tuning, TELLING_LAYERS)).proof.results
        except ProofError as error:
            results += error.results
            if any(each.raised for each in error.results):
                break  # The fault may have left CUDA unusable in this process.
    return results
