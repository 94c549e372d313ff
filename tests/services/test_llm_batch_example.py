import asyncio
import json
import os
import signal
import sys
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from support import scaled

EXAMPLE = Path(__file__).parents[2] / "examples" / "llm_batch.py"


@pytest.mark.skipif(sys.platform == "win32", reason="it sends SIGINT")
@pytest.mark.skipif(not find_spec("openai"), reason="testbed: openai is not installed")
async def test_a_batch_loses_no_call_to_throttling_dropped_connections_or_ctrl_c(tmp_path):
    count = 5000 if scaled(5) == 5 else 300
    prompts = [f"{number}\n" for number in range(count)]
    asked, far_enough = Counter(), asyncio.Event()

    async def complete(request):
        number = int((await request.json())["prompt"])
        asked[number] += 1
        if number == count - 280:  # more than 4 * 64 from the end, so one held reply keeps the run from finishing
            far_enough.set()
            await interrupted.wait()
        if asked[number] == 1 and number % 50 == 7:
            return web.json_response({"error": {"message": "slow down"}}, status=429, headers={"retry-after-ms": "20"})
        if asked[number] == 1 and number % 250 == 9:
            request.transport.abort()
        return web.json_response({"choices": [{"text": str(number * 2)}], "usage": {"total_tokens": 20}})

    interrupted, app = asyncio.Event(), web.Application()
    app.router.add_post("/completions", complete)
    source, answers = tmp_path / "prompts", tmp_path / "answers"
    await asyncio.to_thread(source.write_text, "".join(prompts))
    async with TestServer(app, host="127.0.0.1") as server:
        env = {"OPENAI_BASE_URL": str(server.make_url("")), "OPENAI_API_KEY": "dummy", "MODEL": "mock"}
        env |= {"RPM": "60000", "TPM": "3000000"}

        async def start():
            return await asyncio.create_subprocess_exec(sys.executable, EXAMPLE, source, answers, env=os.environ | env)

        first = await start()
        await far_enough.wait()
        first.send_signal(signal.SIGINT)
        assert await first.wait() == -signal.SIGINT
        interrupted.set()
        written = len((await asyncio.to_thread(answers.read_text)).splitlines())
        assert count - 280 - 4 * 64 < written <= count - 280
        before = asked.copy()
        assert await (await start()).wait() == 0
    rows = map(json.loads, (await asyncio.to_thread(answers.read_text)).splitlines())
    assert list(rows) == [{"prompt": prompt, "answer": str(int(prompt) * 2)} for prompt in prompts]
    assert set(asked - before) == set(range(written, count))
    assert min(asked[7], asked[9]) > 1
