"""SmolLM2-135M answers grpcurl through the tuned GPU path, with transformers' tokens: `python -m benchmarks.answer`.

It downloads nothing. Where the model is not in the hub's cache, random weights of its shape stand in, and where there
is no grpcurl, the Python client does.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import transformers
from huggingface_hub import try_to_load_from_cache

from benchmarks.parts import CPU_CHECKPOINT, CPU_MODEL
from benchmarks.servers import PartFailed, serving
from benchmarks.table import print_header, print_row
from shoal.client import Client
from tests.support.checkpoints import CONFIGS
from tests.support.models import reference_greedy

PROMPT_IDS = [504, 3575, 282, 4649, 314]  # The capital of France is
NEW_TOKENS = 12
# In 16 bits a near-tie could go either way.
FLAGS = ("--device", "cuda", "--dtype", "float32", "--context-length", "64", "--max-running-requests", "2")


def find_model(scratch: Path) -> tuple[Path, str]:
    if isinstance(cached := try_to_load_from_cache(CPU_CHECKPOINT, "model.safetensors"), str):
        return Path(cached).parent, "trained"
    config = transformers.AutoConfig.from_pretrained(CONFIGS / CPU_MODEL, tie_word_embeddings=False)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(scratch)
    return scratch, "random"


def ask(address: str) -> tuple[str, list[int], str]:
    """The client that asked, and the answer's tokens and text."""
    sampling = {"max_new_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True}
    if shutil.which("grpcurl"):
        request = json.dumps({"token_ids": PROMPT_IDS, "sampling": sampling})
        command = ["grpcurl", "-plaintext", "-d", request, address, "shoal.v1.InferenceService/Generate"]
        replies = json.loads("[" + subprocess.check_output(command, text=True).replace("}\n{", "},{") + "]")
        tokens = [token for each in replies for token in each.get("token_ids", ())]
        return "grpcurl", tokens, "".join(each.get("text", "") for each in replies)
    with Client(address) as client:
        replies = list(client.generate(token_ids=PROMPT_IDS, **sampling))
    return "Python", [token for each in replies for token in each.token_ids], "".join(each.text for each in replies)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder, weights = find_model(Path(scratch))
        with serving(["--model-path", str(folder), *FLAGS], Path(scratch, "serve.log")) as (address, _, launch_s):
            asker, tokens, text = ask(address)
            with Client(address) as client:
                load = client.status().shards[0].load
        expected = reference_greedy(folder, PROMPT_IDS, NEW_TOKENS)
    print_header("Weights", "Client", "Launch", "Steps from graphs", "Text", "Equal to transformers'")
    equal = "yes" if tokens == expected else "no"
    print_row(weights, asker, f"{launch_s:.1f} s", str(load.graph_steps), json.dumps(text).replace("|", "/"), equal)
    if tokens != expected:
        raise PartFailed(f"The tokens are {tokens}, and transformers' are {expected}.")
    if load.graph_steps < NEW_TOKENS - 1 or load.late_compilations:
        raise PartFailed(f"Every decode should replay a graph, and none should compile a kernel:\n{load}")


if __name__ == "__main__":
    try:
        main()
    except PartFailed as failure:
        sys.exit(str(failure))
