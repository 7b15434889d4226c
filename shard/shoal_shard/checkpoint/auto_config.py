"""Asks AutoConfig what a family's keys come to. It gets no path, so it can fetch nothing and run no model's code."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from shoal._child import Child, Link
from shoal_shard.host.record import ask_transformers

# Maps a `model_type` and its stated keys to all of its keys, or to why transformers refuses them.
Resolve = Callable[[str, dict[str, Any]], dict[str, Any] | str]


def resolve_here(model_type: str, stated: dict[str, Any]) -> dict[str, Any] | str:
    resolved: dict[str, Any] | str = ask_transformers(_resolve, model_type, stated)
    return resolved


def _resolve(model_type: str, stated: dict[str, Any]) -> dict[str, Any] | str:
    from huggingface_hub.errors import StrictDataclassError
    from transformers import AutoConfig

    # Llama's config refuses a hidden size that the heads do not divide, although its model can run one.
    hidden_size = stated["hidden_size"] - stated["hidden_size"] % stated["num_attention_heads"]
    try:
        return AutoConfig.for_model(model_type, **stated | {"hidden_size": hidden_size}).to_dict()
    except StrictDataclassError as error:
        return str(error.__cause__)


@contextmanager
def resolver_process() -> Iterator[Resolve]:
    """transformers takes about as long to import as torch. `shoal plan` has it done meanwhile, on another core."""
    with closing(Child(__name__, env={"TRANSFORMERS_NO_ADVISORY_WARNINGS": "1"})) as child:

        def resolve(model_type: str, stated: dict[str, Any]) -> Any:
            child.send((model_type, stated))
            return child.receive()

        yield resolve


def main(link: Link) -> None:
    gc.disable()
    sys.modules["torch"] = None  # type: ignore[assignment]  # Otherwise transformers imports it too.
    _resolve("llama", {"hidden_size": 2, "num_attention_heads": 1})  # so that the imports are done when it is asked
    while True:
        link.send(_resolve(*link.receive()))
