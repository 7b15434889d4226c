"""llama.cpp's server, the peer on the CPU, with the float32 weights of a SmolLM2 checkpoint."""

import json
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.servers import PartFailed, running
from tests.support.servers import free_port

PROGRAM = "llama-server"


def version() -> str:
    if not shutil.which(PROGRAM):
        raise PartFailed(f"{PROGRAM} is not on PATH; `make bench` installs it from conda-forge")
    printed = subprocess.run([PROGRAM, "--version"], capture_output=True, text=True, check=False)
    lines = (printed.stdout + printed.stderr).splitlines()
    return next((line.removeprefix("version: ") for line in lines if line.startswith("version")), "unknown")


@contextmanager
def serving(folder: Path, streams: int, tokens_each: int, log: Path) -> Iterator[str]:
    """Yields the flag that points `shoal bench` at it. It has a slot for each stream, and otherwise its defaults."""
    port = free_port()
    with tempfile.TemporaryDirectory() as scratch:
        _write_gguf(folder, model := Path(scratch, "model.gguf"))
        flags = {"model": model, "port": port, "parallel": streams, "ctx-size": streams * tokens_each}
        command = [PROGRAM, *(word for name, value in flags.items() for word in (f"--{name}", str(value)))]
        with running(PROGRAM, command, port, log):
            yield f"--url=http://127.0.0.1:{port}"


def _write_gguf(folder: Path, path: Path) -> None:
    import gguf
    from safetensors.torch import load_file
    from tokenizers import Tokenizer

    config = json.loads((folder / "config.json").read_text())
    layers, heads, kv_heads = (config[f"num_{key}"] for key in ("hidden_layers", "attention_heads", "key_value_heads"))
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    # The server fails a request whose output is not UTF-8, which random prompts bring about. So tokens that hold part
    # of a character are spelled as their ids. That changes no arithmetic, since prompts are sent as ids.
    ids = range(config["vocab_size"])
    spellings = [f"<{each}>" if "\ufffd" in tokenizer.decode([each]) else tokenizer.id_to_token(each) for each in ids]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(spellings)
    writer.add_token_merges([" ".join(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]])
    writer.add_eos_token_id(config["eos_token_id"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for name, weight in load_file(folder / "model.safetensors").items():
        if rotated := {"q_proj": heads, "k_proj": kv_heads}.get(name.split(".")[-2]):
            weight = weight.unflatten(0, (rotated, 2, -1)).transpose(1, 2).flatten(0, 2)  # It rotates adjacent pairs.
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
