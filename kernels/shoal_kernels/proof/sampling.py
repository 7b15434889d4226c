"""Trials of sampling and of the search for n-gram drafts. The twins must draw the very same tokens."""

import torch
from torch import Tensor

from shoal_kernels.interface import Draws, Kernels, SamplingTable
from shoal_kernels.proof.trial import Inputs, Trial

_OFF = {"temperature": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0}
_OFF |= {"frequency_penalty": 0, "top_k": 0, "min_lengths": 0, "bias": 0}
_HISTORY = 6
# One request for each. The settings are strong enough that ignoring one changes its draws.
_REQUESTS: tuple[dict[str, float], ...] = (
    {},
    {"temperature": 4},
    {"temperature": 4, "top_k": 40},
    {"temperature": 2, "top_p": 0.3},
    {"temperature": 4, "min_p": 0.2},
    {"repetition_penalty": 3},
    {"presence_penalty": 2},
    {"frequency_penalty": 2},
    {"min_lengths": _HISTORY + 9},
    {"bias": -5},
)


def sampling_trial(vocab_size: int, *, drafts: bool, keep_scores: bool) -> Trial:
    """A request draws twice, the second time under a mask and with any drafts."""
    requests = len(_REQUESTS)

    def run(kernels: Kernels, inputs: Inputs) -> tuple[Tensor, ...]:
        # Each request's history, stop tokens and biased tokens are among its likeliest.
        scores = torch.randn(requests, vocab_size, generator=inputs.generator) * 2
        likeliest = scores.topk(min(_HISTORY, vocab_size)).indices.int().to(inputs.device)
        logits = scores.repeat(2, 1).to(inputs.device)
        allowed = inputs.below(2**31, 2 * requests, -(-vocab_size // 32)) * 2 + 1
        allowed[:requests] = -1
        ahead = torch.cat([torch.full_like(likeliest[:, :1], -1), likeliest[:, :1]]) if drafts else None
        positions = inputs.ints([likeliest.shape[1]] * requests + [likeliest.shape[1] - 1 + drafts] * requests)
        draws = Draws(inputs.ints([*range(requests)] * 2), positions, ahead, allowed)
        drawn = kernels.sample(logits, _table(inputs, likeliest), draws, keep_scores)
        return (drawn, logits.topk(2).values.nan_to_num(neginf=0)) if keep_scores else (drawn,)

    shape = f"{2 * requests} draws from {vocab_size} tokens{', with drafts' * drafts}{', keeping scores' * keep_scores}"
    return Trial("sample", shape, run, torch.float32, vocab_size * (64 + 2 * requests * 20))


def ngram_trial(length: int, count: int) -> Trial:
    def run(kernels: Kernels, inputs: Inputs) -> tuple[Tensor]:
        rows, ends = inputs.ints([2, 0, 1]), inputs.ints([length - 1, length // 2, 0])
        return (kernels.ngram_lookup(inputs.below(5, 3, length), rows, ends, count),)

    return Trial("ngram_lookup", f"{count} drafts from {length} tokens", run, torch.float32, 256 * length)


def _table(inputs: Inputs, likeliest: Tensor) -> SamplingTable:
    columns = {
        name: torch.tensor([request.get(name, off) for request in _REQUESTS], dtype=torch.float32).to(inputs.device)
        for name, off in _OFF.items()
    }
    first_two, bias = likeliest[:, :2].contiguous(), columns.pop("bias")
    return SamplingTable(
        tokens=likeliest.roll(1, 1),  # The least likely is the prompt, and the others are the output.
        prompt_lengths=torch.ones_like(bias, dtype=torch.int32),
        seeds=(inputs.below(2**31, len(bias)).long() << 32) + 7,
        top_k=columns.pop("top_k").int(),
        min_lengths=columns.pop("min_lengths").int(),
        stop_ids=first_two,
        bias_ids=first_two,
        bias_values=bias[:, None].repeat(1, 2),
        **columns,
    )
