"""Fetch through your own authenticated client: TOKEN=... python examples/own_client.py FOLDER URL...

Its token goes to each URL's own origin, and not to wherever a redirect leads.
"""

import asyncio
import os
import sys

import httpx

from cleanstop import ingest


class Bearer(httpx.Auth):
    def auth_flow(self, request):
        request.headers["Authorization"] = f"Bearer {os.environ['TOKEN']}"
        yield request


async def main(folder, *urls):
    async with httpx.AsyncClient(auth=Bearer(), timeout=60) as client:
        print(await ingest(urls, folder, client=client))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
