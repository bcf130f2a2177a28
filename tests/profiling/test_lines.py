import bdb
import io
import mmap
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

from guardtrain import profile_lines

ROW = re.compile(r" *\d+ +(\d+) +[\d,.]+ +([+-][\d,.]+) +([\d.]+ \w+) +([\d.]+ \w+) +(.*)")


def rows(text):
    """Each line's source, with its hits, increment, bytes made and bytes kept."""
    matches = filter(None, map(ROW.fullmatch, text.splitlines()))
    return {each[5]: (int(each[1]), float(each[2]), each[3], each[4]) for each in matches}


def count_up(limit):
    total = 0
    for number in range(limit):
        total += abs_of(number)
    return total


def abs_of(number):
    return abs(number)


def test_the_example_shows_what_no_grad_saves(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/profile_no_grad.py"), run_name="__main__")
    table = rows(capsys.readouterr().out)
    assert table["with_graph = model(batch)"][2:] == ("32 MiB", "16 MiB")
    assert table["without_graph = model(batch)"][2:] == ("32 MiB", "4.00 MiB")


def test_native_memory_shows_in_the_increment_only(capsys):
    @profile_lines
    def touch():
        block = mmap.mmap(-1, 32 * 2**20)
        block[::4096] = bytes(8192)
        block.close()

    touch()
    table = rows(capsys.readouterr().out)
    assert table["block[::4096] = bytes(8192)"][1:] == (pytest.approx(32, abs=2), "0 B", "0 B")
    assert table["block.close()"][1] == pytest.approx(-32, abs=2)


def test_a_loop_keeps_what_it_appends_and_not_what_it_replaces(capsys):
    @profile_lines()
    def loop(kept):
        for _ in range(5):
            latest = torch.ones(256)
            kept.append(latest + 1)

    loop([])
    table = rows(capsys.readouterr().out)
    assert table["latest = torch.ones(256)"][2:] == ("5 KiB", "1 KiB")
    assert table["kept.append(latest + 1)"][2:] == ("5 KiB", "5 KiB")
    assert table["kept.append(latest + 1)"][0] == 5


def test_each_call_is_appended_to_a_path_or_a_file(tmp_path, capsys):
    stream = io.StringIO()
    to_path, to_stream = profile_lines(file=tmp_path / "log")(count_up), profile_lines(count_up, file=stream)
    assert [to_path(3), to_path(limit=4), to_stream(5)] == [3, 6, 10]
    assert to_path.__name__ == "count_up"
    assert (tmp_path / "log").read_text().count(" in count_up\n") == 2
    assert rows(stream.getvalue())["total += abs_of(number)"][0] == 5
    assert not capsys.readouterr().out


def test_recursion_nesting_methods_and_other_decorators(capsys):
    inner = profile_lines(count_up)

    class Tree:
        @profile_lines
        @torch.no_grad()
        def grow(self, depth):
            below = self.grow(depth - 1) if depth else inner(2)
            return below + torch.ones(256)

    assert Tree().grow(2)[0] == 4
    output = capsys.readouterr().out
    assert (output.count(" in grow\n"), output.count(" in count_up\n")) == (1, 1)
    assert rows(output)["return below + torch.ones(256)"][::2] == (3, "6 KiB")
    assert rows(output)["total += abs_of(number)"][0] == 2


def test_a_failure_still_gives_its_table(capsys):
    @profile_lines
    def fail():
        raise KeyError(torch.ones(256))

    before = sys.gettrace()
    with pytest.raises(KeyError):
        fail()
    assert rows(capsys.readouterr().out)["raise KeyError(torch.ones(256))"][2] == "1 KiB"
    assert sys.gettrace() is before


@pytest.mark.slow
def test_inside_a_compiled_function(capsys):
    @profile_lines
    def double(x):
        return x * 2

    assert torch.compile(lambda x: double(x + 1) + 1, backend="eager")(torch.zeros(256))[0] == 3
    assert rows(capsys.readouterr().out)["return x * 2"][2] == "1 KiB"


def test_a_tracer_that_reinstalls_itself_as_coverage_does_hears_everything(capsys):
    def heard_during(function):
        events = []

        def tracer(frame, event, argument):
            if event == "call":
                sys.settrace(tracer)
            if frame.f_code in (count_up.__code__, abs_of.__code__):
                events.append((event, frame.f_lineno))
            return tracer

        before = sys.gettrace()
        sys.settrace(tracer)
        function(3)
        after = sys.gettrace()
        sys.settrace(before)
        assert after is tracer
        return events

    assert heard_during(profile_lines(count_up)) == heard_during(count_up)
    assert rows(capsys.readouterr().out)["total += abs_of(number)"][0] == 3


class Debugger(bdb.Bdb):
    def __init__(self):
        super().__init__()
        self.totals = []

    def user_line(self, frame):
        if "total" in frame.f_locals:
            self.totals.append(frame.f_locals["total"])
        self.set_continue()


def test_a_debugger_stops_at_its_breakpoints(capsys):
    debugger, before = Debugger(), sys.gettrace()
    debugger.set_break(__file__, count_up.__code__.co_firstlineno + 3)
    try:
        debugger.runcall(profile_lines(count_up), 4)
    finally:
        debugger.clear_all_breaks()
        sys.settrace(before)
    assert debugger.totals == [0, 0, 1, 3]
    assert rows(capsys.readouterr().out)["total += abs_of(number)"][0] == 4


def test_a_debugger_that_starts_inside_takes_over_and_the_table_says_so(capsys):
    debugger, before = Debugger(), sys.gettrace()

    @profile_lines
    def stop():
        total = 7
        debugger.set_trace()
        return total

    assert stop() == 7
    sys.settrace(before)
    assert debugger.totals == [7]
    assert "incomplete: a debugger took over" in capsys.readouterr().out


def generator():
    yield


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: profile_lines("memory.txt"), TypeError, "not a str.*file="),
        (lambda: profile_lines(torch.nn.ReLU()), TypeError, "not a ReLU.*forward"),
        (lambda: profile_lines(generator), TypeError, "generator or coroutine"),
        (lambda: profile_lines(file=3), TypeError, "file=3 is neither"),
        (lambda: profile_lines(file="no/such/log"), ValueError, "file='no/such/log' cannot be written"),
    ],
)
def test_bad_input_is_refused_at_once(call, error, message):
    with pytest.raises(error, match=message):
        call()
