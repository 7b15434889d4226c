"""What kind of drafts a launch makes, and how many."""

from dataclasses import dataclass
from typing import Literal

Algorithm = Literal["NEXTN", "STANDALONE", "NGRAM"]
MAX_NODES = 63  # A tree's attention mask is one int64 for each query.
SHORTEST_MATCH = 2  # tokens, for NGRAM to draft. docs/internals/speculation.md has the measurements.


@dataclass(frozen=True)
class DraftShape:
    algorithm: Algorithm
    steps: int  # the depth of the tree
    topk: int  # the children that a node may have; 1 makes a chain
    nodes: int  # the tokens that the target checks at once: the root, which is the last real token, and the drafts

    @property
    def reach(self) -> int:
        """The KV slots that one step may write for a request, from its root on."""
        return max(self.nodes, 1 + (self.steps - 1) * self.topk)

    @property
    def needs_match(self) -> bool:
        """A draft model has a guess in every step, and must see each to keep its KV. A lookup can sit one out."""
        return self.algorithm == "NGRAM"

    @property
    def lookahead(self) -> int:
        """NextN's KV at a position depends on the token after it, so a cached page is only good before that token."""
        return int(self.algorithm == "NEXTN")


def shape_drafts(algorithm: Algorithm, steps: int | None, topk: int | None, nodes: int | None) -> DraftShape:
    """Fills in what the flags leave out. Raises ValueError where they contradict each other."""
    topk = topk or 1
    steps = steps or (nodes - 1 if nodes and topk == 1 else 3)
    most = 1 + (steps * topk if algorithm == "NGRAM" else topk + (steps - 1) * topk * topk)
    nodes = nodes or min(most, steps + topk, MAX_NODES)
    if not steps + 1 <= nodes <= most:
        allowed = f"{most}" if most == steps + 1 else f"between {steps + 1} and {most}"
        raise ValueError(
            f"With --speculative-num-steps {steps} and --speculative-eagle-topk {topk}, "
            f"--speculative-num-draft-tokens must be {allowed}, got {nodes}. It counts the last real token too."
        )
    shape = DraftShape(algorithm, steps, topk, nodes)
    if shape.reach > MAX_NODES:
        raise ValueError(
            f"These --speculative flags make a tree of {shape.reach} tokens, and the limit is {MAX_NODES}. "
            "Lower --speculative-num-draft-tokens, --speculative-num-steps or --speculative-eagle-topk."
        )
    return shape
