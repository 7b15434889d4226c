"""A small DeepSeek with a draft of each kind that is right often, but not always."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support.models import save_nextn_model, save_small_model, windowed_layers


def save_noisy_copy(folder, copy, noise=0.45):
    shutil.copytree(folder, copy)
    generator = torch.Generator().manual_seed(0)
    for path in copy.glob("*.safetensors"):
        weights = {name: weight.clone() for name, weight in load_file(path).items()}
        for name, weight in sorted(weights.items()):
            if name.endswith("proj.weight"):
                weight += noise * weight.std() * torch.randn(weight.shape, generator=generator)
        save_file(weights, path, {"format": "pt"})
    return copy


@dataclass(frozen=True)
class Drafted:
    target: Path
    exported: Path
    smaller: Path

    @classmethod
    def save(cls, root):
        target, exported = save_nextn_model(root / "target", root / "exported")
        return cls(target, exported, save_noisy_copy(target, root / "smaller"))

    def windowed(self, root):
        """The same with a target that has three window layers to each full one. The exported layer suits its sizes."""
        target = save_small_model("qwen2", root / "target", **windowed_layers(6))
        return Drafted(target, self.exported, save_noisy_copy(target, root / "smaller", noise=0.1))

    def flags(self, algorithm, tree=False):
        """As keyword arguments for EngineSettings."""
        if algorithm is None:
            return {}
        return {
            "speculative_algorithm": algorithm,
            "speculative_draft_model_path": str(self.smaller) if algorithm == "STANDALONE" else None,
            "speculative_num_steps": 3,
            "speculative_eagle_topk": 3 if tree else 1,
            "speculative_num_draft_tokens": 7 if tree else 4,
        }
