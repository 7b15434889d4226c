"""Published configs, and edits to a checkpoint's config."""

import json
from pathlib import Path

CONFIGS = Path(__file__).parents[1] / "data" / "configs"
ABSENT = object()


def write_config(folder, base, **changes):
    """Gives `folder` the config.json of the folder `base`, with keys changed, or removed where they are ABSENT."""
    values = json.loads((base / "config.json").read_text()) | changes
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({k: v for k, v in values.items() if v is not ABSENT}, indent=2))
    return folder
