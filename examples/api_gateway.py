"""A FastAPI service whose workers share one rate limit, with a breaker for each host and a graceful shutdown.

    UPSTREAMS="users=http://127.0.0.1:9001 orders=http://127.0.0.1:9002" \\
        uvicorn --app-dir examples api_gateway:app --workers 4

GET /users/42 is passed on to http://127.0.0.1:9001/42. Together the workers send at most RATE requests a second,
retries included. LIMIT is the file through which they agree; make it a redis:// URL to run on several machines.
"""

import asyncio
import math
import os
import signal
from contextlib import asynccontextmanager
from urllib.parse import quote

import httpx
from fastapi import FastAPI, HTTPException, Request, Response

from cleanstop import CircuitBreaker, CircuitOpen, RateLimiter, keyed, retrying, timeout
from cleanstop.integrations.httpx import RetryTransport

UPSTREAMS = dict(pair.split("=", 1) for pair in os.environ["UPSTREAMS"].split())
RATE, LIMIT = float(os.environ.get("RATE", 50)), os.environ.get("LIMIT", "gateway.limit")


def set_on_shutdown(event):
    """uvicorn ends the lifespan only after the last request, too late to cut retries short. So follow its signals."""
    loop = asyncio.get_running_loop()
    for number in (signal.SIGINT, signal.SIGTERM):

        def handler(number, frame, uvicorns=signal.getsignal(number)):  # noqa: B008
            loop.call_soon_threadsafe(event.set)
            uvicorns(number, frame)

        signal.signal(number, handler)


@asynccontextmanager
async def lifespan(app):
    stopping = asyncio.Event()
    set_on_shutdown(stopping)
    transport = RetryTransport(
        retry=retrying(attempts=3, timeout=20, stop=stopping),  # an attempt under way finishes; no other starts
        guards=[
            keyed(lambda host: CircuitBreaker(name=host, min_calls=3)),
            RateLimiter(RATE, burst=1, shared=LIMIT, name="upstreams"),
            timeout(5),
        ],
    )
    async with httpx.AsyncClient(transport=transport) as client:
        yield {"client": client}


app = FastAPI(lifespan=lifespan)


@app.get("/{service}/{path:path}")
async def forward(service: str, path: str, request: Request):
    if service not in UPSTREAMS:
        raise HTTPException(404, "no such service")
    try:
        reply = await request.state.client.get(f"{UPSTREAMS[service]}/{quote(path)}")
    except CircuitOpen as error:
        raise HTTPException(503, f"{service} is down", {"Retry-After": str(math.ceil(error.retry_after))}) from None
    except (httpx.TransportError, TimeoutError):
        raise HTTPException(502, f"{service} did not answer") from None
    headers = {"X-Worker": str(os.getpid())}
    return Response(reply.content, reply.status_code, headers, reply.headers.get("content-type"))
