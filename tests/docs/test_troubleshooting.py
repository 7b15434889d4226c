"""docs/troubleshooting.md is searched by message, so it must quote the messages as they are."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_every_quoted_message_is_one_that_shoal_prints():
    keys = re.findall(r"^\| `([^`]+)` \|", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    folders = "cli", "kernels", "protos", "router", "shard"
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    # A long message is several literals, one to a line.
    sources = [re.sub(r'"\n\s*f?"', "", path.read_text()) for path in paths]
    assert len(keys) > 40
    assert [
        key for key in keys if not any(all(part.strip() in text for part in key.split("…")) for text in sources)
    ] == []
