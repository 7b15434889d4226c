"""A real checkpoint that writes chosen texts, for tests of what the whole server does with a model's words."""

from itertools import pairwise
from pathlib import Path

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

EOS = "<|im_end|>"
# The prompt ends with the last message's content, so that content is the cue.
CUE_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


def save_reciter(folder, scripts, chat_template=CUE_TEMPLATE):
    """Writes a Llama that answers a prompt ending in a script's first piece with its other pieces, and then EOS.

    Each piece is one token, and the model sees only the last token, so a piece has the same successor wherever it
    occurs. A tuple holds alternatives, best first: the later ones show when a grammar bars the earlier. Pieces are
    ASCII, or hold a space. A grammar takes one in angle brackets for a special token.
    """
    successors = {}
    for script in scripts:
        steps = [(step,) if isinstance(step, str) else step for step in (*script, EOS)]
        for pieces, following in pairwise(steps):
            for piece in pieces:
                assert successors.setdefault(piece, following) == following, f"{piece!r} has two successors"
    tokenizer = _tokenizer(successors, chat_template)
    model = _blank_model(len(tokenizer), tokenizer.eos_token_id)
    head = model.lm_head.weight.data  # [next token, last token]
    head[tokenizer.eos_token_id] = 2  # Off its script, it ends as soon as it may.
    for piece, following in successors.items():
        for rank, successor in enumerate(reversed(following)):
            head[_id_of(successor, tokenizer), _id_of(piece, tokenizer)] = 4 + 2 * rank
    transformers.logging.disable_progress_bar()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Path(folder)


def _id_of(piece, tokenizer):
    (token_id,) = tokenizer.encode(piece, add_special_tokens=False)
    return token_id


def _tokenizer(pieces, chat_template):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([EOS])
    tokenizer.add_tokens([piece for piece in pieces if len(piece.encode()) > 1])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=EOS, chat_template=chat_template)


def _blank_model(vocab_size, eos_token_id):
    """One-hot embeddings pass through a layer of zeros, and the final norm scales them to about 18."""
    config = transformers.LlamaConfig(
        vocab_size=vocab_size,
        hidden_size=-(-vocab_size // 64) * 64,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        head_dim=32,
        max_position_embeddings=4096,
        bos_token_id=None,
        eos_token_id=eos_token_id,
    )
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    for parameter in model.parameters():
        parameter.zero_()
    model.model.embed_tokens.weight.fill_diagonal_(1)
    model.model.norm.weight.fill_(1)
    return model
