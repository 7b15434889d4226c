"""Reads the JSON objects that requests carry as text."""

from typing import Any

from pydantic import TypeAdapter, ValidationError

from shoal.limits import InvalidRequest

Json = dict[str, Any]

# Unlike the json module, this refuses lone surrogates and endless nesting.
_JSON_OBJECT = TypeAdapter(Json)


def json_object(field: str, text: str) -> Json:
    try:
        return _JSON_OBJECT.validate_json(text.removeprefix("\ufeff"))
    except ValidationError as error:
        raise InvalidRequest(field, f"must be a JSON object: {error.errors()[0]['msg']}") from None
