"""Small random checkpoints of each family, and what transformers computes from a checkpoint."""

from functools import cache
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
EOS_ID = 2
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_COMMON = {
    "vocab_size": 503,
    "intermediate_size": 136,
    "num_hidden_layers": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": EOS_ID,
}
# Between them, at 2 to 4 ranks: even and uneven splits, and KV heads replicated evenly and unevenly.
_BY_FAMILY = {
    "llama": {"hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 3, "tie_word_embeddings": True},
    "mistral": {"hidden_size": 128, "num_attention_heads": 8, "num_key_value_heads": 4, "sliding_window": 24},
    "qwen2": {"hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 2},
    "qwen3": {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32},
}


FAMILIES = tuple(_BY_FAMILY)


def save_small_model(family, folder, **config_overrides):
    """Writes a float32 checkpoint with a tokenizer. The same arguments give the same files."""
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.for_model(family, **_COMMON | _BY_FAMILY[family] | config_overrides)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    _randomize(model)
    model.save_pretrained(folder)
    _tokenizer(config.vocab_size).save_pretrained(folder)
    return Path(folder)


def reference_logits(folder_or_name, token_ids):
    """[len(token_ids), vocab_size] in float32."""
    with torch.no_grad():
        return _reference(str(folder_or_name))(torch.tensor([list(token_ids)]), use_cache=False).logits[0]


def reference_greedy(folder_or_name, prompt_ids, n):
    """The next `n` tokens. An EOS does not end them, and the checkpoint's generation defaults play no part."""
    prompt = torch.tensor([list(prompt_ids)])
    model = _reference(str(folder_or_name))
    output = model.generate(prompt, attention_mask=torch.ones_like(prompt), do_sample=False, max_new_tokens=n)
    return output[0, prompt.shape[1] :].tolist()


@cache
def _reference(folder_or_name):
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder_or_name, dtype=torch.float32).eval()
    model.generation_config = transformers.GenerationConfig()
    return model


@torch.no_grad()
def _randomize(model):
    """The layers outweigh the embedding and attention is sharp, so the output follows the context and rarely repeats.
    Logits spread widely, which keeps the best two far apart compared with float32's error."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith("bias"):
            parameter.copy_(0.1 * noise)
        elif name.endswith(("q_norm.weight", "k_norm.weight")):
            parameter.copy_(1.6 + 0.2 * noise)
        elif name.endswith("norm.weight"):
            parameter.copy_(1 + 0.2 * noise)
        else:
            gains = {"q_proj": 1.6, "k_proj": 1.6, "o_proj": 3.0, "down_proj": 3.0, "embed_tokens": 3.0, "lm_head": 3.0}
            parameter.copy_(noise * gains.get(name.split(".")[-2], 1.0) / parameter.shape[1] ** 0.5)


def _tokenizer(vocab_size):
    """Byte-level BPE: the special tokens, the 256 bytes, then pairs of letters until the vocabulary is full."""
    letters = "Ġetaoinshrdlucmfwypvbgkqjxz"
    tokens = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    merges = [(first, second) for first in letters for second in letters[1:]][: max(0, vocab_size - len(tokens))]
    tokens += [first + second for first, second in merges]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token=SPECIAL_TOKENS[0],
        bos_token=SPECIAL_TOKENS[1],
        eos_token=SPECIAL_TOKENS[EOS_ID],
        chat_template=CHAT_TEMPLATE,
    )
