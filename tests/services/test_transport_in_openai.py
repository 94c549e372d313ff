import pytest

from cleanstop import retrying
from cleanstop.integrations.httpx import RetryTransport, SyncRetryTransport
from cleanstop.testing import Fault

openai = pytest.importorskip("openai", reason="testbed: openai is not installed; .ci/bed-services.sh installs it")
OPTIONS = {"retry": retrying(attempts=3, wait=0), "methods": ["POST"]}


@pytest.fixture
def settings(server):
    server.script("chat/completions", Fault(status=429), Fault(drop=True), Fault(status=503))
    yield {"base_url": server.url(""), "api_key": "dummy", "max_retries": 0}
    assert [b"hello" in request.body for request in server.requests] == [True] * 3


async def test_the_async_client_retries_and_then_raises_its_own_error(settings):
    http = openai.DefaultAsyncHttpxClient(transport=RetryTransport(**OPTIONS))
    async with openai.AsyncOpenAI(http_client=http, **settings) as client:
        with pytest.raises(openai.InternalServerError):
            await client.chat.completions.create(model="hello", messages=[])


def test_the_blocking_client_retries_and_then_raises_its_own_error(settings):
    http = openai.DefaultHttpxClient(transport=SyncRetryTransport(**OPTIONS))
    with openai.OpenAI(http_client=http, **settings) as client, pytest.raises(openai.InternalServerError):
        client.chat.completions.create(model="hello", messages=[])
