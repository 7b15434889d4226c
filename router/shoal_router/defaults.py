"""The sampling that a request gets where it asks for none, from the model's generation_config.json."""

import json
import logging

from pydantic import TypeAdapter, ValidationError

from shoal.limits import SAMPLING_RANGES, InvalidRequest, check_range
from shoal.v1.inference_pb2 import Sampling

logger = logging.getLogger(__name__)

_NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}


def default_sampling(generation_config: bytes) -> Sampling:
    """A value that cannot be used is logged, and costs no other its place."""
    try:
        config = dict(json.loads(generation_config))
    except (ValueError, TypeError) as error:
        logger.warning("generation_config.json is not a JSON object, so its sampling defaults are not used: %s", error)
        config = {}
    defaults = Sampling()
    for key, neutral in _NEUTRAL.items():
        try:
            setattr(defaults, key, neutral if config.get(key) is None else _usable(key, config[key]))
        except InvalidRequest as error:
            logger.warning("generation_config.json: %s. Using %g", error, neutral)
            setattr(defaults, key, neutral)
    return defaults


def _usable(key: str, given: object) -> float:
    kind = type(_NEUTRAL[key])
    try:
        value: float = TypeAdapter(kind).validate_python(given)  # It reads "0.6", and 40.0 as an integer.
    except ValidationError:
        raise InvalidRequest(
            key, f"must be {'an integer' if kind is int else 'a number'}, got {json.dumps(given)[:200]}"
        ) from None
    if (key, value) != ("top_k", -1):  # As in a request, that turns it off.
        check_range(key, value, *SAMPLING_RANGES[key])
    return value
