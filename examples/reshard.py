"""Filter JSON Lines files into shards of one size: python examples/reshard.py FOLDER URL...

Ctrl-C leaves only whole shards, and no DONE. Run it again to finish.
"""

import asyncio
import json
import sys

from cleanstop import lines, shard_writer, stream


async def main(folder, *urls, max_bytes="256MB"):
    async with shard_writer(folder + "/part-{:05}.jsonl.gz", max_bytes=max_bytes, marker="DONE") as out:
        for url in urls:
            async with stream(url, decompress=True) as chunks:
                async for line in lines(chunks):
                    if line.strip() and json.loads(line)["lang"] == "en":
                        await out.write(line.rstrip() + b"\n")  # a file's last line may lack its newline
    print(len(out.paths), "shards")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
