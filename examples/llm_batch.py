"""Answer each line of a file with an LLM, in order: python examples/llm_batch.py PROMPTS.txt FOLDER_OR_BUCKET

It keeps within limits on requests and tokens, and retries throttled and dropped calls. Stop it in any way, even with
kill -9, and run it again: each answer is stored once, and only the last ten seconds or so are asked for again.
Set OPENAI_API_KEY, MODEL, and your account's RPM and TPM.
"""

import asyncio
import json
import os
import sys
from itertools import islice

from openai import AsyncOpenAI

from cleanstop import RateLimiter, concurrently, retrying, shard_writer

client = AsyncOpenAI(max_retries=0)
requests = RateLimiter(int(os.getenv("RPM", "500")), per=60)
tokens = RateLimiter(int(os.getenv("TPM", "200000")), per=60)


@retrying(attempts=10)
async def ask(prompt):
    await requests.acquire()
    await tokens.acquire(most := len(prompt) + 200)
    reply = await client.completions.create(model=os.environ["MODEL"], prompt=prompt, max_tokens=200)
    tokens.refund(max(0, most - reply.usage.total_tokens))
    return reply.choices[0].text


async def main(path, folder, seconds=10):
    writer = shard_writer(folder + "/part-{:05}.jsonl", max_seconds=seconds, marker="DONE", if_exists="resume")
    with open(path, encoding="utf-8") as prompts:
        async with client, writer as out:
            answered = out.state or 0
            async with concurrently(ask, islice(prompts, answered, None), limit=64) as outcomes:
                async for outcome in outcomes:
                    answered += 1
                    await out.write(json.dumps({"prompt": outcome.item, "answer": outcome.value}) + "\n", answered)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
