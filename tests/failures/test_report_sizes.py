"""Messages and histories of a group of 10,000 simulated ranks."""

import json
from types import SimpleNamespace

import pytest

from mpicoll import CollectiveTimeout
from mpicoll._cli import diagnose
from mpicoll._diagnosis import history, history_file, reports
from mpicoll._engine import waiting
from mpicoll._tuning import HISTORY_LENGTH

SIZE = 10_000


def _channel(rank=0):
    links = {"window": None, "topology": SimpleNamespace(window=None)}
    return SimpleNamespace(
        name="world", rank=rank, size=SIZE, world_ranks=range(SIZE), pending=[], **links
    )


def _operation(channel, sequence, splits, signature=1):
    pattern = SimpleNamespace(
        name="all_to_all_single",
        description=f"all_to_all_single(dtype=float64, sent={splits}, received={splits})",
        signature=signature,
        balance=0,
        is_round=False,
        peers=range(SIZE),
    )
    fields = {"tag": "", "transport": "mpi", "call_site": "run.py:7 in step", "is_over": True}
    fields["progress"] = 0
    return SimpleNamespace(
        channel=channel, sequence=sequence, pattern=pattern, resolved=lambda value: value, **fields
    )


def test_a_history_is_small_and_still_shows_the_divergence(tmp_path, monkeypatch):
    for rank in (0, 1):
        channel, splits = _channel(rank), [100] * SIZE
        channel.history = [_operation(channel, 0, splits)] * (HISTORY_LENGTH - 1)
        splits[5000] += rank
        channel.history.append(_operation(channel, 1, splits, signature=rank))
        error = ValueError(f"bad splits {splits}\n" + "line\n" * SIZE)
        monkeypatch.setattr(history, "_process", history._Process([channel], rank, SIZE))
        history._note_error(error)
        history_file.save(tmp_path, history._snapshot("error"))
    paths = sorted(tmp_path.iterdir())
    assert max(path.stat().st_size for path in paths) < 60_000
    assert json.loads(paths[0].read_text())["groups"][0]["ranks"] == "0-9999"
    report = "\n".join(diagnose.report(dict(enumerate(map(history_file.load, paths)))))
    assert "The ranks diverged at call 1" in report
    for total in (1000000, 1000001):
        assert f"sent=[100, 100, 100, 100, <... 10000 in all, sum {total}," in report
    assert "failed with ValueError: bad splits [100" in report
    assert len(report) < 3000


def test_a_mismatch_shows_the_odd_rank_among_calls_that_all_differ():
    calls = {rank: f"exchange(dtype=float64, rows to each=[{rank}, 3])" for rank in range(SIZE)}
    calls[7777] = "exchange(dtype=float32, rows to each=[1, 3])"
    lines = str(reports.mismatch("exchange", _channel(), calls, "run.py:7")).splitlines()
    assert f"  rank 7777: {calls[7777]}" in lines
    assert "  ranks 6-7776,7778-9998: other calls; see the call history" in lines
    assert len(lines) <= 12


def test_a_mismatch_shows_the_usual_call_and_shortens_scattered_ranks():
    calls = {rank: f"scan(shape=({rank * (rank < 20) + rank % 2},))" for rank in range(SIZE)}
    text = str(reports.mismatch("scan", _channel(), calls, "run.py:7"))
    assert ",... (4991 in all): scan(shape=(0,))" in text
    assert len(text) < 1000


def test_a_timeout_is_short():
    subject = reports.PendingOperation(_operation(_channel(), 3, list(range(SIZE))))
    subject.keep_mpi_moving = subject.check_peers = lambda: None
    with pytest.raises(CollectiveTimeout, match=r"sent=\[0, 1, 2, 3, <.*>, 9998, 9999\]") as caught:
        waiting.block(lambda: False, subject, 0)
    assert len(str(caught.value)) < 500


def test_abridged_texts_differ_where_the_whole_ones_do():
    lists = [str([1] * 50 + middle + [1] * 50) for middle in ([2, 3], [3, 2])]
    words = ["a" * 5000 + middle + "a" * 5000 for middle in "bc"]
    assert len({reports.abridged(text) for text in (*lists, *words)}) == 4
    assert reports.abridged(short := f"gather(sizes={list(range(32))})") == short
