"""Asks AutoConfig what a family's keys come to. It gets no path, so it can fetch nothing and run no model's code."""

from typing import Any


def resolve(model_type: str, stated: dict[str, Any]) -> dict[str, Any] | str:
    """Maps the stated keys to all of the family's keys, or to why transformers refuses them."""
    from huggingface_hub.errors import StrictDataclassError
    from transformers import AutoConfig

    # Llama's config refuses a hidden size that the heads do not divide, although its model can run one.
    hidden_size = stated["hidden_size"] - stated["hidden_size"] % stated["num_attention_heads"]
    try:
        return AutoConfig.for_model(model_type, **stated | {"hidden_size": hidden_size}).to_dict()
    except StrictDataclassError as error:
        return str(error.__cause__)
