import io
import os
import select
import signal
import subprocess
import sys
import threading

import grpc
import pytest

from shoal.v1.common_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP
from shoal.v1.inference_pb2 import GenerateResponse, Sampling
from shoal_cli.chat import Options, run
from tests.support.scripted_router import ScriptedRouter, listening, refusing


def saying(*pieces, reason=FINISH_REASON_STOP):
    return ScriptedRouter(
        lambda *_: [*(GenerateResponse(text=p) for p in pieces), GenerateResponse(finish_reason=reason)]
    )


def turns(request):
    return [(message.role, message.content) for message in request.messages]


@pytest.fixture
def chat(monkeypatch):
    def chat(router, typed, terminal=False, **options):
        stdin = io.TextIOWrapper(io.BytesIO(typed), encoding="utf-8")
        stdin.isatty = lambda: terminal
        monkeypatch.setattr(sys, "stdin", stdin)
        with listening(router) as address:
            return run(Options(server=address, **options))

    return chat


def test_piped_input_is_one_message_and_only_the_answer_is_printed(chat, capsys):
    router = saying("Pa", "ris")
    assert chat(router, b"Two\nlines \xff\n", system="Be brief.", temperature=0.0, seed=0, top_k=5) == 0
    (request,) = router.requests
    assert turns(request) == [("system", "Be brief."), ("user", "Two\nlines \ufffd")]
    assert request.sampling == Sampling(temperature=0, seed=0, top_k=5)
    assert capsys.readouterr() == ("Paris\n", "")


def test_markup_and_escapes_from_the_model_are_shown_as_text(chat, capsys):
    chat(saying("[bold]a[/oops] :smile:\x1b", "[2J\x07\x9b\r\n\tb"), b"hi")
    assert capsys.readouterr().out == "[bold]a[/oops] :smile:\\x1b[2J\\x07\\x9b\n\tb\n"


def test_history_is_kept_until_it_is_cleared(chat):
    router = saying("ok")
    assert chat(router, b"one\n\ntwo\n/clear\nthree\n/exit\nfour\n", terminal=True, system="s") == 0
    assert [turns(request) for request in router.requests] == [
        [("system", "s"), ("user", "one")],
        [("system", "s"), ("user", "one"), ("assistant", "ok"), ("user", "two")],
        [("system", "s"), ("user", "three")],
    ]


def refuse_long_messages(request, context):
    if request.messages[-1].content == "long":
        context.abort(grpc.StatusCode.INVALID_ARGUMENT, "prompt has 9000 tokens")
    yield GenerateResponse(text="ok", finish_reason=FINISH_REASON_STOP)


def test_a_refused_turn_is_reported_and_left_out_of_the_history(chat, capsys):
    router = ScriptedRouter(refuse_long_messages)
    assert chat(router, b"one\nlong\ntwo\n", terminal=True) == 0
    assert turns(router.requests[-1]) == [("user", "one"), ("assistant", "ok"), ("user", "two")]
    errors = capsys.readouterr().err
    assert "prompt has 9000 tokens" in errors and "/clear" in errors


@pytest.mark.parametrize(("piped", "message"), [(b"long", "9000 tokens"), (b" \n", "Standard input is empty")])
def test_piped_input_that_gets_no_answer_fails_the_command(chat, capsys, piped, message):
    assert chat(ScriptedRouter(refuse_long_messages), piped) == 1
    assert message in capsys.readouterr().err


def test_an_answer_that_is_cut_short_says_so(chat, capsys):
    chat(saying("One, two", reason=FINISH_REASON_LENGTH), b"count")
    assert "length limit" in capsys.readouterr().err


def test_a_model_without_a_chat_template_is_named(chat, capsys):
    router = saying("unused")
    router.info.has_chat_template = False
    assert chat(router, b"hi") == 1
    assert "scripted has no chat template" in capsys.readouterr().err


def test_without_a_server_it_says_how_to_start_one(capsys):
    with refusing() as address:
        assert run(Options(server=address)) == 1
    errors = capsys.readouterr().err
    assert address in errors and "shoal serve" in errors


@pytest.mark.parametrize(("name", "value"), [("top_p", 1.5), ("temperature", float("nan")), ("seed", 2**70)])
def test_bad_sampling_is_refused_by_flag(name, value):
    with pytest.raises(ValueError, match=f"--{name.replace('_', '-')} must be between"):
        Options(**{name: value})


def read_until(terminal, *expected):
    seen = b""
    for text in expected:
        while text not in seen:
            assert select.select([terminal], [], [], 60)[0], f"{text} never came, after {seen}"
            seen += os.read(terminal, 4096)
        seen = seen.partition(text)[2]


@pytest.mark.slow
def test_ctrl_c_cancels_the_answer_and_the_conversation_goes_on():
    cancelled = threading.Event()

    def ramble(request, context):
        ended = threading.Event() if request.messages[-1].content == "more" else cancelled
        context.add_callback(ended.set)
        yield GenerateResponse(text="Once upon")
        ended.wait(120)

    router, (terminal, device) = ScriptedRouter(ramble), os.openpty()
    with listening(router) as address:
        code = (
            "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"  # Background jobs ignore it.
            f"from shoal_cli.chat import *; raise SystemExit(run(Options(server={address!r})))"
        )
        with subprocess.Popen([sys.executable, "-c", code], stdin=device, stdout=device, stderr=device) as chat:
            try:
                read_until(terminal, b"> ")
                os.write(terminal, b"a story\n")
                read_until(terminal, b"Once upon")
                chat.send_signal(signal.SIGINT)
                assert cancelled.wait(30)
                read_until(terminal, b"Stopped", b"> ")
                os.write(terminal, b"shorter\n")
                read_until(terminal, b"Once upon", b"> ")
                for _ in range(300):  # An interrupt that lands inside gRPC can leave one of its locks held.
                    os.write(terminal, b"more\n")
                    read_until(terminal, b"Once upon")
                    chat.send_signal(signal.SIGINT)
                    read_until(terminal, b"Stopped", b"> ")
                os.write(terminal, b"/exit\n")
                assert chat.wait(30) == 0
            finally:
                chat.kill()
                os.close(terminal)
                os.close(device)
    assert turns(router.requests[1]) == [("user", "a story"), ("assistant", "Once upon"), ("user", "shorter")]
