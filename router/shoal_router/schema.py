"""Turns a JSON schema into a rule of llguidance's dialect of Lark."""

import json

from shoal_router.chat import Json

# Enough to indent, while a model that likes white space cannot write it for ever.
WHITESPACE = r"[ ]|\n[ \t]{0,40}"


def json_rule(schema: Json) -> str:
    # Schemas use oneOf for alternatives that exclude each other, even where llguidance cannot prove that they do.
    options = {"whitespace_pattern": WHITESPACE, "coerce_one_of": True}
    return f"%json {json.dumps(schema | {'x-guidance': options}, ensure_ascii=False)}"
