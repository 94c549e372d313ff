"""Answer each line of a file with an LLM, in order: python examples/llm_batch.py PROMPTS.txt ANSWERS.jsonl

It keeps within limits on requests and tokens, and retries throttled and dropped calls. Stop it with Ctrl-C and run it
again: it goes on after the last answer written. Set OPENAI_API_KEY, MODEL, and your account's RPM and TPM.
"""

import asyncio
import json
import os
import sys
from itertools import islice

from openai import AsyncOpenAI

from cleanstop import RateLimiter, concurrently, retrying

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


async def main(prompts, answers):
    answers.seek(0)
    unanswered = islice(prompts, sum(1 for _ in answers), None)
    async with client, concurrently(ask, unanswered, limit=64) as outcomes:
        async for outcome in outcomes:
            print(json.dumps({"prompt": outcome.item, "answer": outcome.value}), file=answers, flush=True)


if __name__ == "__main__":
    with open(sys.argv[1], encoding="utf-8") as prompts, open(sys.argv[2], "a+", encoding="utf-8") as answers:
        asyncio.run(main(prompts, answers))
