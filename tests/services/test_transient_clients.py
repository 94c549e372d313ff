"""`transient` and `throttled` on what HTTP clients, SDKs, gRPC and websockets raise when a server really fails."""

import asyncio
import json
import socket
import ssl
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anyio
import httpx
import pytest
import trio

from cleanstop import retrying, throttled, transient
from cleanstop.testing import instant_retries


def need(name):
    return pytest.importorskip(name, reason="testbed: .ci/bed-services.sh installs the clients")


aiohttp, requests, urllib3, grpc = map(need, ["aiohttp", "requests", "urllib3", "grpc"])
openai, anthropic, boto3, botocore_config = map(need, ["openai", "anthropic", "boto3", "botocore.config"])
azure, azure_rest, obstore_store = map(need, ["azure.core", "azure.core.rest", "obstore.store"])
google_errors, google_auth = map(need, ["google.api_core.exceptions", "google.auth.transport.requests"])
ws_client, ws_server = map(need, ["websockets.asyncio.client", "websockets.asyncio.server"])

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
MESSAGES = [{"role": "user", "content": "hello"}]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def handle(self):
        with suppress(OSError):
            if self.connection.recv(1, socket.MSG_PEEK) == b"\x16":  # TLS
                self.connection.recv(65536)
                self.wfile.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")
                self.connection.recv(1)
            else:
                super().handle()

    def do_GET(self):
        self.close_connection = True
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.server.reply == "hang":
            self.rfile.read(1)
        elif self.server.reply != "drop":
            status, headers, body = self.server.reply
            self.send_response(status)
            for name, value in {"Content-Length": len(body), "Content-Type": "application/json", **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    do_POST = do_CONNECT = do_GET


@pytest.fixture(scope="module")
def web():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.fixture
def closed_port():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound.getsockname()[1]


def raised(function, *args, **kwargs):
    try:
        result = function(*args, **kwargs)
        if asyncio.iscoroutine(result):
            asyncio.run(result)
    except Exception as error:
        return error
    raise AssertionError("it did not fail")


def waits_after(error):
    def fail():
        raise error

    with instant_retries() as waits:
        raised(retrying(attempts=2, wait=0)(fail))
    return waits


def with_httpx(url, timeout):
    httpx.get(url, timeout=timeout, follow_redirects=True, verify=False).raise_for_status()


def with_requests(url, timeout):
    requests.get(url, timeout=timeout).raise_for_status()


def with_urllib3(url, timeout):
    retries = urllib3.Retry(1, status_forcelist=range(400, 600))
    urllib3.request("GET", url, timeout=timeout, retries=retries)


def with_urllib(url, timeout):
    urllib.request.urlopen(url, timeout=timeout).read()


async def with_aiohttp(url, timeout):
    async with aiohttp.request("GET", url, timeout=aiohttp.ClientTimeout(timeout), raise_for_status=True) as reply:
        await reply.read()


def with_openai(url, timeout, **options):
    with openai.OpenAI(base_url=url, api_key="dummy", max_retries=0, timeout=timeout) as client:
        list(client.chat.completions.create(model="m", messages=MESSAGES, **options))


def with_anthropic(url, timeout, **options):
    with anthropic.Anthropic(base_url=url, api_key="dummy", max_retries=0, timeout=timeout) as client:
        list(client.messages.create(model="m", max_tokens=1, messages=MESSAGES, **options))


def with_boto3(url, timeout):
    config = botocore_config.Config(read_timeout=timeout, retries={"total_max_attempts": 1})
    keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy", "region_name": "us-east-1"}
    boto3.client("s3", endpoint_url=url, config=config, **keys).get_object(Bucket="bucket", Key="key")["Body"].read()


def with_azure(url, timeout):
    client = azure.PipelineClient(url, policies=[azure.pipeline.policies.RedirectPolicy(redirect_max=3)])
    client.send_request(azure_rest.HttpRequest("GET", url), read_timeout=timeout).raise_for_status()


def with_google(url, timeout):
    with requests.Session() as session:
        reply = google_auth.Request(session)(url, timeout=timeout)
    raise google_errors.from_http_status(reply.status, "")


def with_obstore(url, timeout):
    keys = {"access_key_id": "dummy", "secret_access_key": "dummy", "region": "us-east-1"}
    options = {"allow_http": True, "timeout": f"{timeout * 1000:.0f}ms"}
    store = obstore_store.S3Store(
        "bucket", endpoint=url, client_options=options, retry_config={"max_retries": 0}, **keys
    )
    store.get("key").bytes()


CLIENTS = [with_httpx, with_requests, with_urllib3, with_urllib, with_aiohttp, with_openai, with_anthropic]
CLIENTS += [with_boto3, with_azure, with_google, with_obstore]
CUT = (200, {"Content-Length": 100, "ETag": '"1"', "Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}, b"{")


@pytest.mark.parametrize("client", CLIENTS)
def test_a_server_that_is_away_is_transient(client, web, closed_port):
    errors = [raised(client, f"http://127.0.0.1:{closed_port}", 10)]
    for web.reply in ("drop", "hang", CUT, (503, {}, b"{}"), (522, {}, b"{}")):
        errors.append(raised(client, web.url, 0.05 if web.reply == "hang" else 10))
    assert [error for error in errors if not transient(error)] == []
    assert [throttled(error) for error in errors] == [False, False, False, False, True, False]


@pytest.mark.parametrize("client", CLIENTS)
def test_a_refusal_a_redirect_loop_and_tls_to_a_plain_port_are_permanent(client, web):
    errors = [raised(client, web.url.replace("http", "https"), 10)]
    for web.reply in ((401, {}, b"{}"), (404, {}, b"{}"), (307, {"Location": "/again"}, b"")):
        errors.append(raised(client, web.url, 10))
    assert [error for error in errors if transient(error)] == []


@pytest.mark.parametrize(("status", "expected"), [(407, False), (502, True)])
def test_a_proxy_that_wants_a_password_is_permanent(web, status, expected, monkeypatch):
    monkeypatch.delenv("no_proxy", raising=False)
    monkeypatch.delenv("NO_PROXY", raising=False)
    web.reply, target = (status, {}, b""), web.url.replace("http", "https")
    assert transient(raised(httpx.get, target, proxy=web.url)) == expected
    assert transient(raised(requests.get, target, proxies={"https": web.url})) == expected


@pytest.mark.parametrize("client", [with_openai, with_anthropic])
def test_the_model_sdks_are_told_whether_and_when_to_retry(client, web):
    def waits(status, headers, **error):
        web.reply = (status, headers, json.dumps({"error": error}).encode())
        return waits_after(raised(client, web.url, 10))

    assert waits(529, {}) == waits(409, {"x-should-retry": "true"}) == [0]
    assert waits(500, {"x-should-retry": "false"}) == waits(400, {}, type="api_error") == []
    assert waits(429, {"x-should-retry": "true"}, code="insufficient_quota") == []
    assert 7 <= sum(waits(429, {"retry-after-ms": "7000"})) <= 7.7


@pytest.mark.parametrize(
    ("client", "kind", "expected"),
    [
        (with_anthropic, "overloaded_error", True),
        (with_openai, "server_error", True),
        (with_openai, "invalid_request_error", False),
    ],
)
def test_an_error_within_a_stream_goes_by_its_type(client, kind, expected, web):
    event = f"event: error\ndata: {json.dumps({'type': 'error', 'error': {'type': kind, 'message': 'no'}})}\n\n"
    web.reply = (200, {"Content-Type": "text/event-stream"}, event.encode())
    assert transient(raised(client, web.url, 10, stream=True)) == expected


def test_each_loop_merges_the_errors_of_several_addresses(closed_port, monkeypatch):
    found = [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (f"127.0.0.{n}", closed_port)) for n in (1, 2)]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **kwargs: found)
    assert transient(raised(asyncio.open_connection, "db.test", closed_port))
    assert transient(raised(anyio.connect_tcp, "db.test", closed_port))
    assert transient(raised(trio.run, trio.open_tcp_stream, "db.test", closed_port))


def test_tls_to_a_plain_port_is_permanent_on_each_loop(web):
    async def with_trio():
        async with await trio.open_ssl_over_tcp_stream(*web.server_address) as stream:
            await stream.do_handshake()

    assert not transient(raised(asyncio.open_connection, *web.server_address, ssl=ssl.create_default_context()))
    assert not transient(raised(anyio.connect_tcp, *web.server_address, tls=True))
    assert not transient(raised(trio.run, with_trio))


@pytest.fixture(scope="module")
def grpc_address():
    def fail(request, context):
        code, _, pushback = request.decode().partition(" ")
        if pushback:
            context.set_trailing_metadata([("grpc-retry-pushback-ms", pushback)])
        context.abort(grpc.StatusCode[code], "no")

    handler = grpc.method_handlers_generic_handler("S", {"M": grpc.unary_unary_rpc_method_handler(fail)})
    with ThreadPoolExecutor(1) as threads:
        server = grpc.server(threads, [handler], options=[("grpc.max_receive_message_length", 100)])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        yield f"127.0.0.1:{port}"
        server.stop(0).wait()


def with_grpc(address, request):
    with grpc.insecure_channel(address) as channel:
        channel.unary_unary("/S/M")(request.encode())


async def with_grpc_aio(address, request):
    async with grpc.aio.insecure_channel(address) as channel:
        await channel.unary_unary("/S/M")(request.encode())


@pytest.mark.parametrize("client", [with_grpc, with_grpc_aio])
def test_grpc_goes_by_its_code_and_pushback(client, grpc_address, closed_port):
    errors = {code.name: raised(client, grpc_address, code.name) for code in grpc.StatusCode if code.name != "OK"}
    retried = {name for name, error in errors.items() if transient(error)}
    assert retried == {"UNAVAILABLE", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED", "ABORTED"}
    assert [name for name, error in errors.items() if throttled(error)] == ["RESOURCE_EXHAUSTED"]
    assert transient(raised(client, f"127.0.0.1:{closed_port}", ""))
    assert not transient(raised(client, grpc_address, "too large" * 100))
    assert waits_after(raised(client, grpc_address, "UNAVAILABLE -1")) == []
    assert 7 <= sum(waits_after(raised(client, grpc_address, "UNAVAILABLE 7000"))) <= 7.7


def test_grpc_with_tls_to_a_plain_port_is_permanent(web):
    with grpc.secure_channel(web.url.removeprefix("http://"), grpc.ssl_channel_credentials()) as channel:
        assert not transient(raised(channel.unary_unary("/S/M"), b""))


@pytest.mark.parametrize(
    ("code", "expected"), [(None, True), (1001, True), (1011, True), (1013, True), (1000, False), (1008, False)]
)
def test_a_closed_websocket_goes_by_its_code(code, expected):
    async def close(connection):
        await connection.recv()
        if code is None:
            connection.transport.abort()
        else:
            await connection.close(code)

    async def main():
        async with ws_server.serve(close, "127.0.0.1", 0) as server:
            url = f"ws://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            async with ws_client.connect(url, proxy=None) as connection:
                await connection.send("hello")
                await connection.recv()

    assert transient(raised(main)) == expected


def test_a_websocket_handshake_goes_by_its_reply(web, monkeypatch):
    async def connect():
        await ws_client.connect(web.url.replace("http", "ws"), proxy=None)

    monkeypatch.setattr(Handler, "protocol_version", "HTTP/1.1")
    web.reply = (503, {"Retry-After": 7, "Vary": "a", "vary": "b", "Connection": "close"}, b"")
    assert 7 <= sum(waits_after(raised(connect))) <= 7.7
    web.reply = (403, {"Connection": "close"}, b"")
    assert not transient(raised(connect))
    web.reply = "drop"
    assert transient(raised(connect))
