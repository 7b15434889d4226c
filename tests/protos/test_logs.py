import json
import logging

import pytest

from shoal.logs import LogSettings, configure_logging

FORGERY = "x\n12:00:00 ERROR   router: forged\r\x1b[2J\u2028\x85"


@pytest.fixture
def log(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])

    def log(**settings):
        configure_logging("router", LogSettings(**settings))
        logging.getLogger("shoal_router.x").info("said %s", FORGERY, extra={"fields": {"request_id": "r1"}})
        return capsys.readouterr().err.splitlines()

    yield log
    configure_logging("tests")


def test_text_in_a_record_cannot_pass_for_another_record(log):
    first, second = log()
    assert first.endswith("INFO    router: said x")
    assert second == r"  12:00:00 ERROR   router: forged\r\x1b[2J\u2028\x85"


def test_a_json_record_is_one_line_with_its_fields(log):
    (entry,) = map(json.loads, log(log_format="json"))
    assert entry.pop("time")
    assert entry == {"level": "info", "source": "router", "message": f"said {FORGERY}", "request_id": "r1"}


def test_the_level_is_obeyed(log):
    assert log(log_level="warning") == []
