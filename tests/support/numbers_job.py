"""A pipeline that writes the numbers below `count`, a page of two to each shard."""

from cleanstop import run_in_thread, shard_writer


def numbers(count):
    return [f"{number}\n" for number in range(count)]


async def main(folder, count, if_exists="resume", whole=False, store_options=None, pattern="part-{:02}.txt"):
    """The last page of a dataset to resume has no state, as an API's has no cursor. `whole` writes through `shard`."""
    options = {"max_records": 2, "marker": "DONE", "if_exists": if_exists, "store_options": store_options}
    async with shard_writer(f"{folder}/{pattern}", **options) as out:
        for start in [] if out.finished else range(out.state or 0, count, 2):
            page = numbers(count)[start : start + 2]
            end = start + len(page)
            state = None if end == count and if_exists == "resume" else end
            if whole:
                async with out.shard(state) as file:
                    await run_in_thread(file.write, "".join(page).encode())
            else:
                await out.write_many(page, state)
