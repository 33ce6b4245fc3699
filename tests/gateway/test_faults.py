"""One bad client or one bad answer harms nobody else, and is logged once."""

from tests.gateway.harness import until


def test_a_bug_is_logged_when_it_starts_and_when_it_ends(gateway, monkeypatch, caplog):
    monkeypatch.setattr("serving.faults.QUIET_S", 1.0)
    monkeypatch.setattr("serving.pipeline.orders._limits", lambda *_: 1 / 0)
    assert {gateway.chat().status for _ in range(20)} == {500}
    until(lambda: "It happened 20 times" in caplog.text)
    assert caplog.text.count("ZeroDivisionError") == 2
