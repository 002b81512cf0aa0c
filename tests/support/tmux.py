"""A tmux server of the test's own, and a second one that plays the user's terminal."""

import shutil
import subprocess
import tempfile

from tests.support.cli import wait_for


class Tmux:
    def __init__(self, podctl):
        self._podctl, self._folder = podctl, tempfile.mkdtemp(prefix="tmux")  # short, for the sockets' sake
        podctl.variables |= {"TMUX_TMPDIR": self._folder, "SHELL": "/bin/sh", "LANG": "C.UTF-8"}
        podctl.variables.setdefault("TERM", "xterm")
        if not podctl.variables["HOME"].startswith(str(podctl.folder)):
            podctl.variables["HOME"] = str(podctl.folder)
        podctl.variables.pop("XDG_CONFIG_HOME", None)

    def __call__(self, *arguments, check=True):
        command = ["tmux", *map(str, arguments)]
        answer = subprocess.run(command, env=self._podctl.variables, capture_output=True, text=True)
        assert not check or answer.returncode == 0, answer.stderr
        return answer.stdout

    def panes(self, session, fields="#{pane_title}"):
        return self("list-panes", "-t", f"={session}:", "-F", fields).splitlines()

    def sessions(self):
        return self("list-sessions", "-F", "#{session_name}", check=False).split()

    def open_terminal(self, *command):
        """Run `command` in 80 columns and 24 lines."""
        start = ["-f", "/dev/null", "new-session", "-d", "-x", 80, "-y", 24, "-c", self._podctl.folder]
        stay = [";", "set-option", "remain-on-exit", "on"]
        self("-L", "terminal", *start, "env", "-u", "TMUX", "-u", "TMUX_PANE", *command, *stay)

    def type(self, *keys):
        self("-L", "terminal", "send-keys", *keys)

    def screen(self):
        return self("-L", "terminal", "capture-pane", "-p", "-S", -9)

    def wait_to_show(self, text):
        try:
            return wait_for(lambda: text in (screen := self.screen()) and screen, seconds=30)
        except AssertionError:
            raise AssertionError(f"no {text!r} in:\n{self.screen()}") from None

    def close(self):
        self("-L", "terminal", "kill-server", check=False)
        self("kill-server", check=False)
        shutil.rmtree(self._folder)
