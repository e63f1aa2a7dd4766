"""On a terminal. What a user would see there is worked out by pyte, a terminal emulator."""

import fcntl
import os
import pty
import re
import select
import struct
import termios
from pathlib import Path

import pyte
import pytest
from harness import wait_until

WAIT = """
import os, sys, time
def wait(name):
    while not os.path.exists(name): time.sleep(0.01)
"""


class Terminal:
    def __init__(self, launch, columns=100, rows=24):
        self.launch = launch
        self.ours, self.theirs = pty.openpty()
        self.screen = pyte.HistoryScreen(columns, rows, history=100_000)
        self.stream = pyte.ByteStream(self.screen)
        self.recording = b""
        self.resize(columns, rows)

    def resize(self, columns, rows):
        self.screen.resize(rows, columns)
        fcntl.ioctl(self.ours, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def start(self, source, *words, ranks, **streams):
        self.launch.write("t.py", WAIT + source)
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self.theirs) | streams
        options = {"before": ["setsid", "--ctty"], "env": {"TERM": "xterm-256color"}}
        self.run = self.launch.start(*words, "--", "t.py", ranks=ranks, **options, **streams)
        return self.run

    def lines(self):
        """All that is on the screen or has scrolled off it."""
        while select.select([self.ours], [], [], 0)[0]:
            data = os.read(self.ours, 65536)
            self.recording += data
            self.stream.feed(data)
        columns = range(self.screen.columns)
        above = ["".join(line[x].data for x in columns) for line in self.screen.history.top]
        return [line.rstrip() for line in (*above, *self.screen.display) if line.strip()]

    def until(self, pattern, count=1):
        def matching():
            found = [line for line in self.lines() if re.search(pattern, line)]
            return len(found) >= count and found

        return wait_until(matching, f"{pattern!r} on the terminal")

    def finish(self, code=0):
        """The lines that stay."""
        wait_until(lambda: (self.lines(), self.run.process.poll() is not None)[1])
        self.run.wait(code)
        return self.lines()


@pytest.fixture
def terminal(launch, monkeypatch):
    for name in ("COLUMNS", "LINES", "NO_COLOR"):
        monkeypatch.delenv(name, raising=False)
    made = Terminal(launch)
    yield made
    os.close(made.ours)
    os.close(made.theirs)


def test_ranks_have_a_terminal_as_wide_as_the_prefix_leaves(terminal):
    terminal.start(
        "import signal\ndef size(*_):  # one write, since the signal could come between those of print\n"
        "    words = sys.stdout.isatty(), sys.stderr.isatty(), *os.get_terminal_size()\n"
        "    os.write(1, b'%a %a %d %d\\n' % words)\n"
        "signal.signal(signal.SIGWINCH, size)\nsize()\nwait('go')",
        ranks=2,
    )
    terminal.until(r"^\[rank .\] True True 91 24$", 2)
    terminal.resize(60, 30)
    terminal.until(r"^\[rank .\] True True 51 30$", 2)
    Path("go").touch()
    terminal.finish()


@pytest.mark.parametrize("warm", ["true", "false"])
def test_rich_draws_as_wide_as_the_prefix_leaves_and_stdin_still_works(terminal, warm):
    run = terminal.start(
        "import rich.console\nconsole = rich.console.Console()\nprint('before', console.width)\n"
        "input()\nwhile os.get_terminal_size().columns > 60: time.sleep(0.01)\n"
        "print('after', console.width, sys.stdin.isatty())",
        f"job.warm_start={warm}",
        ranks=1,
    )
    terminal.until("before")
    terminal.resize(60, 30)
    os.write(terminal.ours, b"\n")
    terminal.finish()
    assert run.log() == "before 91\nafter 51 True\n"


def test_a_line_that_is_written_in_pieces_is_whole_in_a_recording_of_the_terminal(terminal):
    terminal.start(
        "for piece in 'loss', ' 0.5', ' at 7':\n    print(piece, end='', flush=True)\n"
        "    wait(piece[-1])\nprint()",
        ranks=1,
    )
    for shown in "loss", "loss 0.5", "loss 0.5 at 7":
        terminal.until(f"{shown}$")
        Path(shown[-1]).touch()
    terminal.finish()
    assert b"[rank 0] loss 0.5 at 7\r\n" in terminal.recording


def test_a_stream_that_is_redirected_or_not_shown_is_no_terminal(terminal):
    with open("out", "w") as out:
        source = "print(sys.stdout.isatty(), sys.stderr.isatty())"
        run = terminal.start(source, "logs.console=0:all", ranks=2, stdout=out)
    terminal.finish()
    assert Path("out").read_text() == "[rank 0] False True\n" and run.log(1) == "False False\n"


TQDM = """
from tqdm import tqdm
for n in tqdm(range(200), mininterval=0, miniters=1):
    if n == 50: tqdm.write("a quarter")
    if n == 100: wait("go")
    time.sleep(0.002)
print("done")
"""


def test_each_ranks_bar_is_live_on_a_row_of_its_own(terminal):
    run = terminal.start(TQDM, ranks=4)
    terminal.until("a quarter", 4)
    bars = terminal.until(r"100/200 .*\]$", 4)
    assert [bar[:8] for bar in bars] == [f"[rank {rank}]" for rank in range(4)]
    assert all(98 <= len(bar) <= 100 for bar in bars) and len(terminal.lines()) == 8
    Path("go").touch()
    lines = terminal.finish()
    assert len(lines) == 13 and sum("200/200" in line for line in lines) == 4, lines
    assert run.log(3) == "a quarter\ndone\n"
    assert re.fullmatch(r"100%\|█+\| 200/200 [^\r\x1b\n]*\n", run.log(3, "stderr.log"))
    assert not list(run.dir.rglob("*.tty"))


def test_more_bars_than_rows_do_not_flood_the_screen(terminal):
    terminal.start(TQDM.replace('tqdm.write("a quarter")', "pass"), ranks=30)
    terminal.until(r"^\.\.\. and 18 more ranks")
    terminal.until("100/200", 12)
    assert len(terminal.lines()) == 13
    Path("go").touch()
    assert len(terminal.finish()) == 61


def test_nested_bars(terminal):
    run = terminal.start(
        "from tqdm import trange\nfor epoch in trange(5, desc='epoch', mininterval=0):\n"
        "    for step in trange(20, desc='step', leave=False, mininterval=0):\n"
        "        if (epoch, step) == (2, 10): wait('go')",
        ranks=2,
    )
    terminal.until("step: .* 10/20", 2)
    terminal.until("epoch: .* 2/5", 2)
    Path("go").touch()
    assert len(terminal.finish()) == 3
    assert re.fullmatch(r"epoch: 100%.* 5/5 .*\n", run.log(1, "stderr.log"))


def test_rich_is_live_and_in_colour_and_its_log_is_plain(terminal):
    run = terminal.start(
        "from rich.progress import Progress\nwith Progress() as progress:\n"
        "    tasks = [progress.add_task(name, total=50) for name in ('train', 'valid')]\n"
        "    for n in range(50):\n        if n == 25: print('half'); wait('go')\n"
        "        for task in tasks: progress.update(task, advance=1, refresh=True)",
        ranks=2,
    )
    terminal.until(r"\] (train|valid) .* 50%", 4)
    cells = [cell for row in terminal.screen.buffer.values() for cell in row.values()]
    assert {cell.fg for cell in cells} != {"default"}
    Path("go").touch()
    assert len(terminal.finish()) == 7
    assert re.fullmatch(r"half\ntrain ━+ 100% \S+\nvalid ━+ 100% \S+\n", run.log(1))


def test_no_line_is_lost_and_last_words_are_kept(terminal):
    run = terminal.start(
        "for n in range(1000): print(n); print(f'\\r{n}', end='', file=sys.stderr)\n"
        "print('last', end=''); open(os.environ['RANK'], 'w'); wait('0'); wait('1'); os.kill(os.getpid(), 9)",
        ranks=2,
    )
    lines = terminal.finish(137)
    expected = [*map(str, range(1000)), "last"]
    for rank in range(2):
        assert run.log(rank).split("\n") == expected and run.log(rank, "stderr.log") == "999"
        own = [line[9:] for line in lines if line.startswith(f"[rank {rank}] ")]
        assert sorted(own) == sorted([*expected, "999"])


def test_a_prompt_is_shown_and_answered(terminal):
    run = terminal.start("print('hello', input('name? '))", ranks=1)
    terminal.until(r"name\?$")
    os.write(terminal.ours, b"you\n")
    lines = terminal.finish()
    assert "name? you" in lines[0] and "hello you" in lines[1] and "hello you" in run.log()
