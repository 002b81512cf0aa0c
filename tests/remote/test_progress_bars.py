import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from podctl.views import lines as lines_module
from podctl.views.lines import LinePrinter, Screen

# Each state stays until the test has seen it.
BAR = (
    r"echo before; for i in 1 2; do printf '\rstep %s/2\033[K' $i >&2; "
    "until [ -e ~/seen-$i ]; do sleep 0.05; done; done; echo >&2; sleep 0.2; echo after"
)


def acknowledge(servers, step):
    for server in servers:
        (server.home / f"seen-{step}").touch()


@pytest.mark.parametrize("command", ["exec", "launch", "logs"])
def test_each_state_is_a_line_in_a_pipe_while_the_command_runs(podctl, hosts, command):
    servers = hosts.pod("lab", 1)
    arguments = [command, "--pod", "lab", "--", BAR]
    if command == "logs":
        podctl("launch", "--detach", *arguments[1:])
        arguments = ["logs", "-f"]

    with podctl.spawn(*arguments) as process:
        stream = process.stderr if command == "exec" else process.stdout
        states = (line for line in stream if line.startswith("[0] ") and "step" in line)
        for step in (1, 2):
            assert next(states) == f"[0] step {step}/2\n"
            acknowledge(servers, step)
        assert list(states) == []
    assert process.returncode == 0


@pytest.mark.parametrize("command", ["exec", "launch"])
def test_a_terminal_redraws_each_workers_bar_in_place(podctl, hosts, tmux, command):
    servers = hosts.pod("lab", 2)
    stay = ["sh", "-c", '"$@"; echo "ended with $?"', "sh"]
    tmux.open_terminal(*stay, *podctl.command, command, "--pod", "lab", "--", BAR)

    for step in (1, 2):
        screen = tmux.wait_to_show(f"[0] step {step}/2\n[1] step {step}/2\n")
        assert screen.count("] step") == 2
        acknowledge(servers, step)

    screen = tmux.wait_to_show("ended with 0")
    for worker in (0, 1):
        assert re.findall(rf"(?m)^\[{worker}\] (?!podctl)(.*)", screen) == ["before", "step 2/2", "after"]


def shown(content, size, *, is_live=False, longest=99):
    written, screen = [], Screen()
    screen.is_live, screen.track_bar = is_live, lambda _: None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lines_module, "write_all", lambda _, data: written.append(data))
        lines = LinePrinter(screen, "stdout", "> ", longest)
        for start in range(0, len(content), size):
            lines.feed(content[start : start + size])
        lines.close()
    printed = b"".join(written).decode().splitlines()
    assert all(line.startswith("> ") for line in printed)
    return [line[2:] for line in printed]


@settings(max_examples=60)
@given(st.text("ab\né€😀", max_size=60), st.integers(1, 9))
def test_lines_come_out_whole_however_the_bytes_were_cut(text, size):
    lines = shown(text.encode(), size, longest=16)
    assert all(len(line.encode()) <= 16 + size for line in lines)
    assert "".join(lines) == text.replace("\n", "")
    if all(len(line.encode()) <= 16 for line in text.splitlines()):
        assert lines == text.splitlines()


@settings(max_examples=150)
@given(st.lists(st.text("ab\ré", max_size=8), min_size=1, max_size=4), st.integers(1, 9))
def test_a_pipe_loses_no_state_and_a_terminal_keeps_the_last(lines, size):
    content = "".join(f"{line}\n" for line in lines).encode()
    states = [list(filter(None, line.split("\r"))) or [""] for line in lines]
    assert shown(content, size) == [state for line in states for state in line]
    assert shown(content, size, is_live=True) == [line[-1] for line in states]
