from cleanstop import atomic_write
from cleanstop._temp import files


async def test_short_lines_share_thread_calls(tmp_path, monkeypatch):
    calls, real = [], files.run_io
    monkeypatch.setattr(files, "run_io", lambda *args: calls.append(1) or real(*args))
    async with atomic_write(tmp_path / "a", "w") as f:
        for _ in range(10_000):
            await f.write("line\n")
    assert 0 < len(calls) < 10
    assert (tmp_path / "a").read_text() == "line\n" * 10_000
