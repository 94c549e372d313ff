from cleanstop import Source
from cleanstop._cli.sources import count_files


def test_the_bar_knows_the_files_of_a_range():
    assert count_files([Source("https://example.com/{00..09}/{1..3}"), Source("https://example.com/{a}")]) == 31
