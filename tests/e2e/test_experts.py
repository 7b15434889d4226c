"""Mixtures of experts through real servers."""

import pytest
import torch
import transformers

from tests.support.engine import random_prompt
from tests.support.models import reference_greedy
from tests.support.quantized import fp8, save_quantized
from tests.support.servers import Server

pytestmark = pytest.mark.slow

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def test_an_fp8_deepseek_on_four_ranks_gives_the_tokens_of_its_twin(small_model, tmp_path):
    folder, twin = save_quantized(small_model("deepseek_v3", moe_intermediate_size=160), tmp_path, fp8())
    flags = "--tp 4 --ep 2 --quantization fp8 --chunked-prefill-size 16 --max-running-requests 2"
    prompt = random_prompt(41)
    with Server(folder, *flags.split(), "--cuda-graph-bs", 2) as server:
        expected = reference_greedy(twin, prompt, 16)
        assert server.tokens(prompt, 16) == expected
        hit = list(server.start(prompt, 16))
        assert [token for response in hit for token in response.token_ids] == expected
        assert hit[-1].usage.cached_tokens == 32


def test_granite_on_two_ranks_answers_as_transformers_does():
    flags = "--tp 2 --context-length 128 --chunked-prefill-size 32 --max-running-requests 2 --disable-cuda-graph"
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    questions = {"What is the capital of France?": "Paris", "What is 12 times 12?": "144"}
    chats = [[{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}] for text in questions]
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]
    with Server(GRANITE, *flags.split()) as server:
        answers = [server.tokens(prompt, 12) for prompt in prompts]

    # Not the shared reference, which would keep these 5 GB for the rest of the run.
    model = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    for prompt, answer, fact in zip(prompts, answers, questions.values(), strict=True):
        with torch.no_grad():
            logits = model(torch.tensor([prompt + answer[:-1]])).logits[0, len(prompt) - 1 :]
        assert answer == logits.argmax(1).tolist()
        assert fact in tokenizer.decode(answer)
