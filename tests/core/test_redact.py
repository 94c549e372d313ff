import json
import logging
import pickle
import time

import pytest
from support.ingestion import QUICK

from cleanstop import Source, SourceError, SpaceError, ingest, retrying
from cleanstop._core import signals
from cleanstop.compat.ray import call_with_retry

SHOWN = {
    "503 for url 'https://me:hunter2@host/a?k=hunter2&hunter2'\nMore": "503 for url 'https://host/a?k=***&***'\\nMore",
    "no postgresql+asyncpg://me:hun/ter@2@db:5432/x, sorry": "no postgresql+asyncpg://db:5432/x, sorry",
    "redis://:hunter'2@cache": "redis://cache",
    "exceeded with url: /a?key=hunter2 (Caused by)": "exceeded with url: /a?key=*** (Caused by)",
    "/a?q=two words&sig=hunter2": "/a?q=*** words&sig=***",
    '{"url":"http://host/?a=hunter2","n":1}': '{"url":"http://host/?a=***","n":1}',
    "http://host/cb#access=hunter2.": "http://host/cb.",
    "http://host/?next=http://other/?a=hunter2": "http://host/?next=***",
    "me:hunter2@host/a is not there": "host/a is not there",
    "host=db password=hunter2 port=1": "host=db password=*** port=1",
    "{'Authorization': 'Basic hunter2', 'api_key': 'hunter2'}": "{'Authorization': '***', 'api_key': '***'}",
    "Authorization: Bearer hunter2 was refused": "Authorization: *** was refused",
    "Server=db;UID=me;PWD=hunter2": "Server=db;UID=me;PWD=***",
    "UID=me;Pwd={hunter 2};Port=1": "UID=me;Pwd={***};Port=1",
    "user: me password: hunter2 port: 1": "user: me password: *** port: 1",
    "db_password:hunter2": "db_password:***",
    "client_secret = a-hunter2": "client_secret = ***",
    "sent X-Auth-Token: hunter2 twice": "sent X-Auth-Token: *** twice",
    "api-key: hunter2": "api-key: ***",
    "Ocp-Apim-Subscription-Key:hunter2": "Ocp-Apim-Subscription-Key:***",
    "[(b'x-auth-token', b'hunter2')]": "[(b'x-auth-token', '***')]",
    "Cookie: a=hunter2; b=hunter2 was sent": "Cookie: *** was sent",
    "a\x1b[2J\r\x9b\u2028\u202e\udc80": "a\\x1b[2J\\r\\x9b\\u2028\\u202e\\udc80",
}
HARMLESS = ["Is it there? Ask bob@example.com.", r"C:\a@b\c#1?.csv", "https://host/@scope/a", "no token: it expired"]
HARMLESS += ["/run/token: Permission denied", "duplicate key: 5"]


def failing(error, **policy):
    def fail():
        raise error

    with pytest.raises(type(error)) as caught:
        retrying(attempts=2, wait=0, **policy)(fail)()
    return caught.value


@pytest.mark.parametrize(("text", "shown"), [*SHOWN.items(), *zip(HARMLESS, HARMLESS, strict=True)], ids=ascii)
def test_logs_and_our_errors_are_scrubbed_and_the_users_error_is_not(caplog, text, shown):
    error = ConnectionError(text)
    assert failing(error) is error and error.args == (text,)
    assert f"(ConnectionError: {shown});" in caplog.messages[0]
    for ours in (SourceError(text), SpaceError(text)):
        assert str(ours) == str(pickle.loads(pickle.dumps(ours))) == shown


def test_a_name_is_scrubbed_in_the_log_and_in_telemetry(caplog, monkeypatch):
    seen = []
    monkeypatch.setattr(signals, "observers", [lambda kind, details: seen.append(details["name"])])
    failing(ConnectionError(), name="https://host/?key=hunter2")
    assert set(seen) == {"https://host/?key=***"} and "hunter2" not in caplog.text


def test_match_sees_the_message_as_it_is(caplog):
    error = ValueError("http://host/?state=busy\nlater")
    failing(error, on=ValueError, match="busy\nlater")
    assert len(caplog.records) == 1
    outcomes = [error, None]

    def once():
        if outcome := outcomes.pop(0):
            raise outcome

    call_with_retry(once, "once", ["state=busy"], 2, 0)


@pytest.mark.parametrize(
    "unit", ["a", "?", "&a", "ab://", "ab://a:", "ab:/a:@", "a:", "a:a@", "token='", "'", "?=", "."]
)
def test_hostile_text_takes_linear_time(unit):
    started = time.process_time()
    text = unit * (150_000 // len(unit))
    SourceError(f"{text} @?{text} http://{text}?@")
    str(Source(f"http://{text}?"))
    assert time.process_time() - started < 3


async def test_a_report_as_a_dict_is_json_without_secrets(server, tmp_path, caplog):
    def headers():
        raise RuntimeError("no https://me:hunter2@login/?key=hunter2\udc80 \udc80")

    caplog.set_level(logging.DEBUG, "cleanstop")
    server.put("a", b"abc")
    sources = [
        Source(server.url("a").replace("://", "://me:hunter2@") + "?sig=hunter2", headers={"X-Key": "hunter2"}),
        Source(server.url("b") + "?sig=hunter2", mirrors=[server.url("c") + "?sig=hunter2"]),
        Source(server.url("d"), headers=headers),
    ]
    report = await ingest(sources, tmp_path, errors="continue", retry=QUICK)
    found = report.to_dict()
    assert b"hunter2" not in json.dumps(found, ensure_ascii=False).encode() + caplog.text.encode()
    assert (found["ok"], found["bytes"], found["skipped"], len(found["failed"])) == (False, 3, [], 2)
    assert found["done"] == [
        {
            "source": server.url("a") + "?sig=***",
            "path": str(tmp_path / "a"),
            "status": "done",
            "size": 3,
            "checksum": report.done[0].checksum,
            "attempts": 1,
            "error": None,
        }
    ]
