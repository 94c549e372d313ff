import pytest

from cleanstop._stores.http.cookies import MAX_COOKIES, MAX_PER_PATH, CookieJar
from cleanstop._stores.http.url import HttpUrl

HOME = HttpUrl("http://www.a.test/x/y")


@pytest.mark.parametrize(
    ("line", "url", "sent"),
    [
        ("a=1", "http://www.a.test/x/z", True),
        ("a=1", "http://www.a.test/x", True),
        ("a=1", "http://www.a.test/xy", False),
        ("a=1", "http://sub.www.a.test/x/y", False),
        ("a=1; path=/x/", "http://www.a.test/x/z/z", True),
        ("a=1; Domain=.A.test; Path=/", "http://cdn.a.test/", True),
        ("a=1; Domain=a.test; Path=/", "http://a.test/", True),
        ("a=1; Domain=a.test; Path=/", "http://ba.test/", False),
        ("a=1; Domain=b.test; Path=/", "http://b.test/", False),
        ("a=1; Domain=test; Path=/", "http://b.test/", False),
        ("a=1; Secure", "https://www.a.test/x/y", True),
        ("a=1; Expires=Thu, 01-Jan-1970 00:00:00 GMT", HOME.text, False),
        ("a=1; Max-Age=1000; Expires=Thu, 01 Jan 1970 00:00:00 GMT", HOME.text, True),
        ("a=1; Max-Age=soon; Expires=never", HOME.text, True),
        ("a=1\rX: y", HOME.text, False),
    ],
)
def test_a_cookie_goes_only_where_it_belongs(line, url, sent):
    jar = CookieJar()
    jar.store(HOME, line)
    assert jar.cookies_for(HttpUrl(url)) == (["a=1"] if sent else [])


def test_a_cookie_is_replaced_and_removed_by_its_name_and_path():
    jar = CookieJar()
    for line in ("a=1; Path=/", "a=2", "a=3", "b=4", "b=; Max-Age=0"):
        jar.store(HOME, line)
    assert jar.cookies_for(HOME) == ["a=3", "a=1"]


def test_a_full_jar_keeps_the_cookies_that_are_in_use():
    jar, urls = CookieJar(), [HttpUrl(f"http://www.a.test/{n}/f") for n in range(2 * MAX_COOKIES)]
    jar.store(HOME, "login=1; Path=/")
    for url in urls:
        assert jar.cookies_for(url) == ["login=1"]
        jar.store(url, "t=1")
    assert sum("t=1" in jar.cookies_for(url) for url in urls) == MAX_COOKIES - 1


def test_a_new_name_with_each_response_does_not_grow_the_header_for_ever():
    jar = CookieJar()
    for n in range(2 * MAX_PER_PATH):
        jar.store(HOME, f"t{n}=1")
    assert jar.cookies_for(HOME) == [f"t{n}=1" for n in range(MAX_PER_PATH, 2 * MAX_PER_PATH)]
