"""Large requests are read in other processes, with the answers and the refusals that small ones get."""

import gzip
import json
import signal
from contextlib import closing

import grpc
import psutil
import pytest

from shoal import ShoalError
from shoal.transport import open_channel
from shoal.v1.inference_pb2 import GenerateRequest, GenerateResponse
from shoal_router.http.bodies import Body
from shoal_router.offload import INLINE_BYTES, Offload
from shoal_router.wire import MAX_JSON_VALUES
from tests.router.dialects import CITY, HELLO
from tests.router.harness import tokens_of

pytestmark = pytest.mark.slow

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
PADDING = " " * INLINE_BYTES
REQUIRED = {"tools": [{"function": {"name": "f", "parameters": {"type": "object"}}}], "tool_choice": "required"}


@pytest.fixture
def ask_both_ways(router, monkeypatch):
    """The answers to a body, and to the same with a field that makes it large and changes nothing."""

    def ask(path, body):
        small = router.http(path, body, {"X-Request-Id": "a"})
        with monkeypatch.context() as patch:  # The router of the tests shares their process.
            patch.setattr(Body, "parse", None)
            patch.setattr("shoal_router.router.prepare_now", None)
            large = router.http(path, body | {"cache_salt": PADDING}, {"X-Request-Id": "a"})
        return [(status, answer | {"created": 0}) for status, answer in (small, large)]

    return ask


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        (COMPLETIONS, {"prompt": ["Hello 🙂", "world"], "echo": True, "logprobs": 2, "n": 2, "seed": 1}, 200),
        (COMPLETIONS, {"prompt": [5], "seed": 2**64 - 1, "max_tokens": 2.0, "metadata": [float("nan")]}, 200),
        (CHAT, {"messages": HELLO, "max_tokens": 3, "seed": 1, "stop": "again"} | REQUIRED, 200),
        ("/generate", {"text": "a", "return_logprob": True, "sampling_params": {"seed": 1}}, 200),
        ("/generate", {"text": "a", "lora_path": "a"}, 400),
        (COMPLETIONS, {"prompt": [[5], [5] * 5000]}, 400),
        (COMPLETIONS, {"prompt": "a", "temperature": float("inf")}, 400),
        (COMPLETIONS, {"prompt": "a", "suffix": "a"}, 400),
        (COMPLETIONS, {"prompt": "\ud83d"}, 400),
        (CHAT, {"messages": [{"content": "a"}]}, 400),
        (CHAT, {"messages": HELLO, "extra_body": {"top_k": 1}, "seed": 1, "max_tokens": 3}, 200),
        (CHAT, {"messages": HELLO, "guided_json": CITY}, 400),
    ],
)
def test_a_large_body_is_answered_as_a_small_one_but_not_read_on_the_loop(ask_both_ways, path, body, status):
    small, large = ask_both_ways(path, body)
    assert small[0] == status
    if "\ud83d" in body.values():  # The message has the fault's place in the text.
        small[1]["error"]["message"] = large[1]["error"]["message"]
    assert large == small


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_large_body_may_be_saved_on_windows_or_compressed(router, shard, reference, encoding):
    data = (json.dumps({"prompt": "naïve"}, ensure_ascii=False) + PADDING).encode(encoding)
    assert router.http(COMPLETIONS, gzip.compress(data), {"Content-Encoding": "gzip"})[0] == 200
    assert shard.submitted[0].prompt_ids == reference.encode("naïve").ids


def test_only_the_values_that_are_read_count_towards_the_limit(router):
    lists = "[" + "[[[[]]]]," * (MAX_JSON_VALUES // 4) + "0]"
    chat = '{"max_tokens": 1, "messages": [{"role": "user", "content": "a"}], "%s": {"a": %s}}'
    assert router.http(CHAT, chat % ("unknown", lists))[0] == 200
    assert router.http(CHAT, chat % ("chat_template_kwargs", json.dumps('\\"' + lists)))[0] == 200
    status, answer = router.http(CHAT, chat % ("chat_template_kwargs", lists))
    assert (status, answer["error"]["message"]) == (400, "body has more than 2097152 JSON values, which is the limit")
    calls = [{"name": "f", "arguments": lists[: len(lists) // 2]}] * 2
    with pytest.raises(ShoalError, match=r"messages has more than 2097152 JSON values"):
        router.client.tokenize(messages=[{"role": "assistant", "tool_calls": calls}])


def test_a_body_over_the_limit_is_refused_before_it_is_sent(router):
    with closing(router.send(COMPLETIONS, b"", {"Content-Length": str(2**25 + 1)})) as connection:
        connection.sock.settimeout(30)
        assert connection.getresponse().status == 413
    assert router.http(COMPLETIONS, gzip.compress(b" " * (2**25 + 1)), {"Content-Encoding": "gzip"})[0] == 413


def test_large_grpc_requests_are_answered_as_small_ones(router, reference):
    text = "Hello world " * (INLINE_BYTES // 2)
    token_ids = router.client.tokenize(text)
    assert token_ids == reference.encode(text).ids
    assert router.client.detokenize(token_ids, skip_special_tokens=True) == text
    with open_channel(router.address) as channel:
        generate = channel.unary_stream("/shoal.v1.InferenceService/Generate", None, GenerateResponse.FromString)
        asked = GenerateRequest(messages=HELLO, sampling={"seed": 1, "max_new_tokens": 5})
        small = tokens_of(generate(asked.SerializeToString()))
        asked.cache_salt = PADDING
        assert tokens_of(generate(asked.SerializeToString())) == small
        for garbage in b"\xff", b"\xff" * 2 * INLINE_BYTES:
            with pytest.raises(grpc.RpcError, match=r"request is not a valid shoal\.v1\.GenerateRequest") as caught:
                list(generate(garbage))
            assert caught.value.code() is grpc.StatusCode.INVALID_ARGUMENT


def test_a_reading_process_starts_when_it_is_needed_and_ends_with_its_router(harness):
    def readers():
        return {child for child in psutil.Process().children() if "shoal_router.offload" in child.cmdline()}

    earlier, router = readers(), harness.router(harness.shard())
    assert router.http(COMPLETIONS, {"prompt": [5]})[0] == 200
    assert readers() == earlier
    assert [router.http(COMPLETIONS, {"prompt": [5], "user": PADDING})[0] for _ in range(2)] == [200, 200]
    (reader,) = readers() - earlier
    router.close()
    assert not reader.is_running()


def test_a_reading_process_that_dies_fails_one_job_alone(harness):
    offload = Offload()
    harness.callback(lambda: harness.run(offload.close()))
    with pytest.raises(ShoalError, match="reads large requests was killed by SIGKILL"):
        harness.run(offload.run(signal.raise_signal, 9))
    with pytest.raises(RuntimeError, match="TypeError"):
        harness.run(offload.run(abs, "a"))
    assert harness.run(offload.run(abs, -3)) == 3
