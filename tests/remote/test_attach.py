import os
import re
import signal
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from podctl.remote.tmux.server import Grid
from tests.support.cli import wait_for
from tests.support.openssh import make_key

SETTINGS = """
set -g base-index 3
set -g pane-base-index 7
set -g status off
set -g default-command 'echo not for podctl'
set -g mouse on
bind -n F12 display-message mine
bind -n F9 set -g @pressed yes
"""


def lines_of(paths):
    return [path.read_text().splitlines() if path.exists() else [] for path in paths]


def test_one_typed_line_runs_once_on_64_workers_from_a_small_terminal(podctl, hosts, tmux):
    addresses = [f"127.0.{8 + n // 16}.{n % 16 + 1}" for n in range(64)]
    servers = [
        hosts.server(None, home="home", addresses=addresses[n : n + 16], options=["MaxStartups 99"])
        for n in range(0, 64, 16)
    ]
    hosts.add_pod("big", [f"{address}:{server.port}" for server in servers for address in server.addresses])
    files = [servers[0].home / address for address in addresses]

    tmux.open_terminal(*podctl.command, "attach", "big")
    screen = tmux.wait_to_show("SYNC ON  typing goes to all 64 | F12 toggles")
    tmux.type("set -- $SSH_CONNECTION; echo all >> ~/$3", "Enter")
    wait_for(lambda: all(lines_of(files)))
    tmux.type("F12")
    tmux.wait_to_show("SYNC OFF  typing goes to worker 0")
    tmux.type("echo alone >> ~/$3", "Enter")
    wait_for(lambda: len(lines_of(files)[0]) == 2)

    assert lines_of(files) == [["all", "alone"], *[["all"]] * 63]
    assert "worker 1 " in screen
    assert tmux.panes("podctl-big", "#{@podctl-worker}") == [str(n) for n in range(64)]
    assert min(map(int, tmux.panes("podctl-big", "#{pane_width}"))) >= 39


def test_it_works_inside_tmux_and_leaves_the_users_settings_alone(podctl, hosts, tmux, tmp_path):
    servers = hosts.pod("my.lab", 3)
    (tmp_path / "settings").write_text(SETTINGS)
    tmux.open_terminal("tmux", "-f", tmp_path / "settings", "new-session", "-s", "mine", "/bin/sh")
    wait_for(lambda: tmux("list-clients", check=False))

    def settings():
        views = [["show-options", scope] for scope in ("-g", "-gw", "-s")] + [["show-options", "-t", "mine"]]
        return [tmux(*view) for view in (*views, ["list-keys", "-T", "root"], ["list-keys", "-T", "prefix"])]

    before, keys = settings(), tmux("list-keys")
    tmux.type(" ".join([*podctl.command, "attach", "--pod", "my.lab"]), "Enter")
    tmux.wait_to_show("SYNC ON  typing goes to all 3")
    tmux.type("echo x >> ~/typed", "Enter")
    wait_for(lambda: lines_of(server.home / "typed" for server in servers) == [["x"]] * 3)

    assert tmux("list-clients", "-F", "#{client_session}") == "podctl-my~lab\n"
    assert settings() == before
    tmux.type("F9")  # The user's own keys still work there.
    wait_for(lambda: tmux("show-options", "-gqv", "@pressed"))
    assert "Ended 1 tmux session" in podctl("attach", "my.lab", "--kill")
    assert (tmux.sessions(), tmux("list-keys")) == (["mine"], keys)


def test_a_live_session_is_reused_and_fixed_and_follows_new_addresses(podctl, hosts, tmux):
    servers = hosts.pod("lab", 4)

    def attach():
        podctl("attach", "lab", "--detach")
        assert tmux.panes("podctl-lab", "#{pane_title} #{pane_dead}") == [f"worker {n} 0" for n in range(4)]
        return tmux.panes("podctl-lab", "#{pane_pid}")

    first = attach()
    assert attach() == first

    os.kill(int(first[2]), signal.SIGKILL)
    tmux("kill-pane", "-t", tmux.panes("podctl-lab", "#{pane_id}")[0])
    wait_for(lambda: "1" in tmux.panes("podctl-lab", "#{pane_dead}"))
    fixed = attach()
    assert [old == new for old, new in zip(first, fixed, strict=True)] == [False, True, False, True]

    podctl("pod", "rm", "lab")
    hosts.add_pod("lab", [*servers[:3], moved := hosts.server(None)])
    attach()
    tmux("send-keys", "-t", "=podctl-lab:", "echo x >> ~/typed", "Enter")
    wait_for(
        lambda: (
            lines_of(server.home / "typed" for server in (*servers, moved))
            == [["x"], ["x"], ["x"], [], ["x"]]
        )
    )


def test_a_worker_that_is_down_gets_a_dead_pane_and_a_changed_key_is_refused(podctl, hosts, tmux):
    servers = hosts.pod("lab", 2)
    podctl("exec", "--pod", "lab", "--", "true")
    servers[1].stop()

    assert "worker 1 (" in podctl.fails(1, "attach", "--detach")
    wait_for(lambda: tmux.panes("podctl-lab", "#{pane_dead}") == ["0", "1"])
    dead = tmux.panes("podctl-lab", "#{pane_id}")[1]
    assert "Connection refused" in tmux("capture-pane", "-p", "-J", "-t", dead)

    make_key(servers[1].host_key)
    servers[1].start()
    assert "host key has changed" in podctl.fails(1, "attach", "--detach")
    assert tmux.panes("podctl-lab", "#{pane_dead}") == ["0", "1"]


def test_a_pane_whose_ssh_fails_shows_why(podctl, hosts, tmux):
    hosts.add_pod("lab", [hosts.server(None, options=["MaxSessions 0"])])

    podctl("attach", "lab", "--detach")

    wait_for(lambda: tmux.panes("podctl-lab", "#{pane_dead} #{pane_dead_status}") == ["1 255"])
    assert "open failed" in tmux("capture-pane", "-p", "-J", "-t", "=podctl-lab:")


def test_leaving_the_shells_ends_the_session(podctl, hosts, tmux):
    hosts.pod("lab", 1)

    for _ in range(6):  # tmux misses an exit only now and then.
        podctl("attach", "lab", "--detach")
        tmux("send-keys", "-t", "=podctl-lab:", "exit 0", "Enter")
        wait_for(lambda: not tmux.sessions(), seconds=30)


def test_some_workers_and_the_logs_are_sessions_of_their_own(podctl, tmux):
    assert "No run has been launched" in podctl.fails(2, "attach", "local:3", "--logs")
    program = r"printf 'I am %s \033[2J\n' $PODCTL_WORKER; until [ -e ../go ]; do sleep 0.1; done; echo later"
    podctl("launch", "--pod", "local:3", "--detach", "--", program)

    podctl("attach", "--workers", "1-2", "--detach")
    podctl("attach", "--logs", "--detach")
    (podctl.home / "pods/local+3/go").touch()

    assert tmux.panes("podctl-local+3/1-2") == ["worker 1", "worker 2"]
    tmux("send-keys", "-t", "=podctl-local+3/1-2:", "test -t 0 && echo x >> ~/typed", "Enter")
    typed = [podctl.home / f"pods/local+3/worker-{n}/typed" for n in range(3)]
    wait_for(lambda: lines_of(typed) == [[], ["x"], ["x"]])
    for number, pane in enumerate(tmux.panes("podctl-local+3/logs", "#{pane_id}")):
        expected = f"I am {number} \\x1b[2J\nlater"
        wait_for(lambda pane=pane, expected=expected: expected in tmux("capture-pane", "-p", "-t", pane))
    assert "No pod was named" in podctl.fails(2, "attach", "--kill")
    assert "Ended 2 tmux sessions" in podctl("attach", "local:3", "--kill")


def test_odd_characters_in_the_state_folder_reach_ssh_as_text(podctl, hosts, tmux, tmp_path):
    podctl.variables["PODCTL_HOME"] = str(tmp_path / 'it\'s #{my} "100%" $state;')
    hosts.pod("lab", 1)
    podctl("attach", "lab", "--detach")
    assert tmux.panes("podctl-lab", "#{@podctl-connected}") == ["1"]


def test_no_tmux_is_a_clear_error(podctl):
    assert "attach needs tmux" in podctl.fails(1, "attach", "local", PATH=os.path.dirname(sys.executable))


@pytest.mark.parametrize(
    ("panes", "width", "height"), [(1, 80, 23), (7, 80, 23), (16, 80, 23), (23, 30, 5), (40, 250, 70)]
)
def test_tmux_takes_the_layout_as_it_is(tmux, panes, width, height):
    grid = Grid.fit(panes, width, height)
    tmux("new-session", "-d", "-s", "s", "-x", grid.width, "-y", 300, "sleep", 60)
    tmux(
        *["split-window", "sleep", 60, ";", "select-layout", "even-vertical", ";"] * (panes - 1),
        "select-layout",
        grid.layout,
    )

    assert tmux("display-message", "-p", "#{window_width} #{window_height}").split() == [
        str(grid.width),
        str(grid.height),
    ]
    assert len(set(tmux.panes("s", "#{pane_left} #{pane_top}"))) == panes


@given(st.integers(1, 512), st.integers(1, 400), st.integers(1, 120))
def test_every_pane_has_room_on_any_terminal(panes, width, height):
    grid = Grid.fit(panes, width, height)
    cells = re.findall(r"(\d+)x(\d+),\d+,\d+,0(?![\dx])", grid.layout)
    assert len(cells) == panes
    assert all(int(wide) >= 19 and int(high) >= 3 for wide, high in cells)
    assert grid.is_on_screen == ((grid.width, grid.height) == (width, height))
