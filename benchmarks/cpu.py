"""Shoal against llama.cpp's server on this CPU, with SmolLM2-135M in float32: `python benchmarks/cpu.py`.

It needs `llama-server` on PATH (conda-forge's llama.cpp has it) and `pip install gguf`. The servers run one after the
other, and the same `shoal bench` loads each over HTTP.
"""

import json
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import suppress
from pathlib import Path

import gguf
from safetensors.torch import load_file

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from shoal_shard.checkpoint.locate import locate
from tests.support.servers import Server, free_port, wait_for

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STREAMS, INPUT_TOKENS, OUTPUT_TOKENS = (1, 16), 32, 64


def write_gguf(folder: Path, path: Path) -> None:
    config, bpe = json.loads((folder / "config.json").read_text()), json.loads((folder / "tokenizer.json").read_text())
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
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(bpe["model"]["vocab"], key=bpe["model"]["vocab"].get))
    writer.add_token_merges([each if isinstance(each, str) else " ".join(each) for each in bpe["model"]["merges"]])
    writer.add_eos_token_id(config["eos_token_id"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for name, weight in load_file(folder / "model.safetensors").items():
        if turned := {"q_proj": heads, "k_proj": kv_heads}.get(name.split(".")[-2]):
            weight = weight.unflatten(0, (turned, 2, -1)).transpose(1, 2).flatten(0, 2)  # It rotates adjacent pairs.
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def is_healthy(url: str) -> bool:
    with suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=1):
        return True
    return False


def rates(url: str, scratch: Path) -> list[float]:
    """Output tokens/s for each number of streams."""
    measured, output = [], scratch / "bench.json"
    for streams in STREAMS:
        sizes = f"--num-requests={streams}", f"--input-tokens={INPUT_TOKENS}", f"--output-tokens={OUTPUT_TOKENS}"
        bench = sys.executable, "-m", "shoal_cli", "bench", f"--url={url}", "--request-rate=inf", f"--output={output}"
        subprocess.run([*bench, *sizes], check=True, stdout=subprocess.DEVNULL)
        (result,) = json.loads(output.read_text())["results"]
        measured.append(result["tokens_per_s"])
    return measured


def main(scratch: Path) -> None:
    with Server(MODEL, "--context-length", 256) as server:
        ours = rates(server.url, scratch)
    write_gguf(locate(MODEL, weights=True), scratch / "model.gguf")
    port = free_port()
    command = [
        "llama-server",
        "-m",
        scratch / "model.gguf",
        "--port",
        port,
        "-np",
        max(STREAMS),
        "-c",
        256 * max(STREAMS),
    ]
    with subprocess.Popen([str(each) for each in command], stderr=subprocess.DEVNULL) as peer:
        try:
            wait_for(lambda: is_healthy(f"http://127.0.0.1:{port}"), 60, "llama-server")
            theirs = rates(f"http://127.0.0.1:{port}", scratch)
        finally:
            peer.kill()
    print("| Streams | Shoal | llama.cpp | Ratio |\n|---|---|---|---|")
    for streams, own, other in zip(STREAMS, ours, theirs, strict=True):
        print(f"| {streams} | {own:.1f} | {other:.1f} | {own / other:.2f} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
