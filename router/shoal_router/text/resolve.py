"""A program that prints, as JSON, the tokenizer that transformers makes of a model folder.

tokenizer.json alone does not say: transformers rebuilds the pipeline according to the tokenizer's class, and converts
older formats. It also imports torch wherever torch is installed, so the router runs it as this short-lived process.
Standard input gives a directory and the folder's name within it, as a JSON list.
"""

import gc
import json
import os
import sys


def main() -> None:
    gc.disable()  # Nothing here lives long enough to be worth collecting.
    # A None entry tells transformers that torch is absent, which saves most of its start-up time.
    sys.modules["torch"] = None  # type: ignore[assignment]
    from transformers import AutoTokenizer

    directory, folder = json.load(sys.stdin)
    os.chdir(directory)
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    if not hasattr(tokenizer, "backend_tokenizer"):
        sys.exit(f"{type(tokenizer).__name__} cannot be run by the tokenizers library")
    template = tokenizer.chat_template
    resolved = {
        "pipeline": tokenizer.backend_tokenizer.to_str(),
        "special_tokens": tokenizer.special_tokens_map,
        "chat_templates": {"default": template} if isinstance(template, str) else template or {},
    }
    print(json.dumps(resolved))


if __name__ == "__main__":
    main()
