"""`policy.iterate` over pages."""

import pytest

from cleanstop import retrying

POLICY = retrying(attempts=2, wait=0)


def flaky_pages(asked, failures_each=1):
    async def pages(cursor):
        for number in range(cursor or 0, 99):
            asked.append(number)
            if asked.count(number) <= failures_each:
                raise ConnectionError
            yield {"number": number, "next": number + 1 if number < 5 else None}

    return pages


@pytest.mark.parametrize("start", [None, 3])
async def test_each_page_has_all_attempts_and_none_is_the_end(start):
    asked = []
    async with POLICY.iterate(flaky_pages(asked), start=start, cursor=lambda page: page["next"]) as pages:
        assert [page["number"] async for page in pages] == list(range(start or 0, 6))
    assert asked == sorted(2 * list(range(start or 0, 6)))


async def test_one_page_can_use_up_the_attempts():
    async with POLICY.iterate(flaky_pages([], 2), cursor=lambda page: page["next"]) as pages:
        with pytest.raises(ConnectionError, match="after 2 attempts"):
            await anext(pages)


async def test_without_a_cursor_start_is_a_count():
    async with POLICY.iterate(lambda start: range(start, 4), start=2) as items:
        assert [item async for item in items] == [2, 3]
    with pytest.raises(TypeError, match="count of items"):
        POLICY.iterate(list, start="abc")
