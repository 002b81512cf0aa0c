"""A tmux session with one pane for each worker, in which typing goes to all.

Every option is set on the session, its window or its panes, so the user's own stay as they are.
"""

import contextlib
import os
import re
import shlex
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from podctl.home import file_lock, home
from podctl.pods.workers import Worker, fingerprint
from podctl.remote.agents.client import DirectAgent
from podctl.remote.agents.fleet import Outcomes, fan_out
from podctl.remote.ranges import format_workers
from podctl.remote.ssh.connection import accepted_identities, connect
from podctl.remote.ssh.host_keys import HostKeyChanged
from podctl.remote.ssh.proxies import open_gateway
from podctl.remote.ssh.quoting import command_line
from podctl.remote.ssh.system_ssh import escape_percent, login_options, ssh_command
from podctl.remote.tmux.server import Command, Grid, Tmux
from podctl.remote.worker.protocol import calls
from podctl.remote.worker.system.text import printable
from trainer.spec.errors import RequestError, UserError, WorkError

MAX_PANES = 512
TOGGLE_KEY = "F12"

# Key bindings belong to the whole server, so ours are in a table that only our sessions look at.
_KEY_TABLE = "podctl"
_PLACEHOLDER = ("sleep", "600")
_MARK_CONNECTED = 'set-option -p -t "$TMUX_PANE" @podctl-connected 1'
# When a pane dies, tmux may drop what it has not read yet, and its notice scrolls the top line away.
_KEEP_LAST_OUTPUT = 'echo; "$@"; status=$?; [ $status = 0 ] || sleep 0.1'
# A tmux built with libutempter can miss SIGCHLD, and then shows a pane that exited with 0 as dead.
_SIGNAL_UNTIL_REAPED = (
    "trap '' HUP; while sleep 0.2 && kill -0 $$ && kill -s CHLD $PPID; do :; done >/dev/null 2>&1 &"
)
_WRAPPER = ("sh", "-c", f"{_KEEP_LAST_OUTPUT}; {_SIGNAL_UNTIL_REAPED} exit $status", "pane")
_SECONDS_TO_CONNECT = 60
_TRIES_WITHOUT_PROGRESS = 3
# Panes get these variables from this process, because an older tmux server may have stale values.
_INHERITED = ("SSH_AUTH_SOCK", "PATH", "CLOUDSDK_")

_SYNC_STATE = (
    "#{?pane_synchronized,#[reverse] SYNC ON #[noreverse] typing goes to all #{window_panes},"
    "#[reverse] SYNC OFF #[noreverse] typing goes to worker #{@podctl-worker}}"
)
_SESSION_OPTIONS = {
    "destroy-unattached": "off",
    "key-table": _KEY_TABLE,
    "status": "on",
    "status-left": f"{_SYNC_STATE} | {TOGGLE_KEY} toggles | #{{@podctl-pod}} | #{{prefix}} arrows move",
    "status-format[0]": "#[align=left]#{E:status-left}",
}
_WINDOW_OPTIONS = {
    "remain-on-exit": "failed",
    "synchronize-panes": "on",
    "automatic-rename": "off",
    "pane-border-status": "top",
    # Show our own option, because the worker's shell may overwrite the pane's title.
    "pane-border-format": "#{?pane_active,#[reverse],} worker #{@podctl-worker}#{?pane_dead, off,} ",
}


@dataclass(frozen=True)
class _Pane:
    id: str
    worker: int | None  # None for a pane that the user opened
    is_dead: bool
    is_connected: bool
    fingerprint: str


class PaneSession:
    """A tmux session for a pod. Each choice of workers, and of shells or logs, has a separate session."""

    def __init__(
        self, tmux: Tmux, pod: str, chosen: Sequence[int] | None, logs: Mapping[int, str] | None = None
    ) -> None:
        """`logs` gives the attempt's folder on each worker. With it, the panes follow that attempt's log."""
        self._tmux, self._pod, self._logs = tmux, pod, logs
        # tmux allows neither . nor : in a name. A pod's name cannot contain their replacements, ~ and +.
        parts = [pod.replace(".", "~").replace(":", "+"), *(["logs"] if logs is not None else [])]
        self.name = "podctl-" + "/".join([*parts, *([format_workers(chosen)] if chosen else [])])
        self._window = ""

    def open(self, workers: Sequence[Worker], chosen: Sequence[int], size: tuple[int, int]) -> Outcomes[None]:
        """Start the panes that are missing, dead or out of date, and return the outcomes of only those."""
        if len(chosen) > MAX_PANES:
            raise RequestError(
                f"attach shows at most {MAX_PANES} workers.", hint="Choose some with --workers."
            )
        with file_lock(home() / "attach.lock"):
            self._window = self._find_window()
            good = {(pane.worker, pane.fingerprint) for pane in self._panes() if not pane.is_dead}
            needed = [index for index in chosen if (index, self._fingerprint(workers[index])) not in good]
            probed = fan_out(workers, lambda index: self._command(workers[index]), needed)
            is_refused = any(isinstance(error, HostKeyChanged) for error in probed.errors.values())
            if is_refused or len(probed.errors) == len(chosen):
                probed.require_all()
            self._window = self._window or self._create(chosen[0], size)
            self._arrange(chosen, size)
            errors = {**probed.errors, **self._start(workers, probed)}
        started = dict.fromkeys(index for index in needed if index not in errors)
        return Outcomes(workers, started, dict(sorted(errors.items())))

    def enter(self) -> None:
        if os.environ.get("TMUX"):
            self._tmux.run(["switch-client", "-t", self._window])
        else:
            os.execv(self._tmux.program, ["tmux", "attach-session", "-t", self._window])

    def kill(self, *, whole_pod: bool) -> int:
        """End this session, or all of the pod's, and return how many were ended."""
        sessions = self._tmux.table(["list-sessions"], "session_id", "@podctl-pod", "session_name")
        targets = [
            session
            for session, pod, name in sessions
            if pod == self._pod and (whole_pod or name == self.name)
        ]
        if targets and len([pod for _, pod, _ in sessions if pod]) == len(targets):  # They are our last.
            with contextlib.suppress(WorkError):
                self._tmux.run(["unbind-key", "-a", "-T", _KEY_TABLE])
        self._tmux.run(*(["kill-session", "-t", session] for session in targets))
        return len(targets)

    def _fingerprint(self, worker: Worker) -> str:
        return fingerprint(ssh_command(worker, {}), self._logs[worker.index] if self._logs else None)

    def _command(self, worker: Worker) -> list[str]:
        """Log in once, and return the ssh command for the worker's pane.

        The login pins or checks the host key, and waits for a new SSH key to be accepted. The rules for host
        keys thus exist only in podctl, and a pane's ssh accepts only a pinned key.
        """
        remote = []
        if self._logs is None:
            with connect(worker) as connection:
                accepted = accepted_identities(connection)
        else:
            with contextlib.closing(DirectAgent(worker)) as agent:
                accepted = accepted_identities(agent.connection)
                remote = [command_line(agent.call(calls.log_command, attempt=self._logs[worker.index]))]
        options = {
            **login_options(worker, accepted),
            "PermitLocalCommand": "yes",
            "LocalCommand": escape_percent(f"{shlex.quote(self._tmux.program)} {_MARK_CONNECTED}"),
        }
        return [*ssh_command(worker, options), *remote]

    def _find_window(self) -> str:
        windows = self._tmux.table(
            ["list-windows", "-a"], "session_id", "window_id", "@podctl-panes", "@podctl-pod", "session_name"
        )
        ours = [row for row in windows if row[-1] == self.name]
        if ours and not ours[0][3]:
            raise RequestError(f"You have a tmux session named {self.name} of your own.", hint="Rename it.")
        return next((f"{session}:{window}" for session, window, has_panes, *_ in ours if has_panes), "")

    def _panes(self) -> list[_Pane]:
        fields = ("pane_id", "@podctl-worker", "pane_dead", "@podctl-connected", "@podctl-fingerprint")
        rows = self._tmux.table(["list-panes", "-t", self._window], *fields) if self._window else []
        return [
            _Pane(pane, int(worker) if worker else None, dead == "1", connected == "1", digest)
            for pane, worker, dead, connected, digest in rows
        ]

    def _create(self, first: int, size: tuple[int, int]) -> str:
        session, window = f"={self.name}:", ["-P", "-F", "#{session_id}:#{window_id}", "-n", "workers"]
        # The session outlives its panes' window if the user has opened another in it.
        exists = [self.name] in self._tmux.table(["list-sessions"], "session_name")
        new = ["new-session", "-d", "-s", self.name, "-x", str(size[0]), "-y", str(size[1])]
        target, *_ = self._tmux.run(
            [*(["new-window", "-t", session] if exists else new), *window, *_PLACEHOLDER],
            *(["set-option", "-t", session, *option] for option in _SESSION_OPTIONS.items()),
            ["set-option", "-t", session, "@podctl-pod", self._pod],
            *(["set-option", "-w", "-t", session, *option] for option in _WINDOW_OPTIONS.items()),
            ["set-option", "-wq", "-t", session, "allow-set-title", "off"],  # since tmux 3.5
            ["set-option", "-w", "-t", session, "@podctl-panes", "new"],
            ["set-option", "-p", "-t", session, "@podctl-worker", str(first)],
        )
        self._bind_keys()
        return target

    def _bind_keys(self) -> None:
        """Bind the toggle key. Our key table replaces the root table, so copy that and its mouse bindings."""
        with tempfile.NamedTemporaryFile("w", encoding="utf-8") as script, contextlib.suppress(WorkError):
            for line in self._tmux.run(["list-keys", "-T", "root"]):
                print(re.sub(r"-T\s+root\b", f"-T {_KEY_TABLE}", line, count=1), file=script, flush=True)
            self._tmux.run(["source-file", script.name])
        self._tmux.run(["bind-key", "-T", _KEY_TABLE, TOGGLE_KEY, "set-option", "-w", "synchronize-panes"])

    def _arrange(self, chosen: Sequence[int], size: tuple[int, int]) -> None:
        window, panes = ["-t", self._window], self._panes()
        by_worker = {pane.worker: pane.id for pane in panes}
        surplus = [pane.id for pane in panes if pane.worker not in (None, *chosen)]
        missing = [index for index in chosen if index not in by_worker]
        grid = Grid.fit(len(panes) + len(missing) - len(surplus), size[0], size[1] - 1)
        checksum = self._tmux.run(["display-message", "-p", *window, "#{@podctl-panes}"])
        if not missing and not surplus and checksum == [grid.layout[:4]]:
            return  # Keep any layout that the user has made since.
        commands: list[Command] = []
        if missing:
            commands.append(
                ["resize-window", *window, "-x", str(grid.width), "-y", str(6 * (len(panes) + len(missing)))]
            )
            commands.append(["select-pane", "-t", panes[0].id])
        for index in chosen if missing else ():
            if index in by_worker:
                commands.append(["select-pane", "-t", by_worker[index]])
                continue
            # A split needs room in the pane that it divides, so the panes are evened out before each.
            commands.append(["select-layout", *window, "even-vertical"])
            commands.append(["split-window", *window, *(["-b"] if index == chosen[0] else []), *_PLACEHOLDER])
            commands.append(["set-option", "-p", *window, "@podctl-worker", str(index)])
        self._tmux.run(
            *commands,
            *(["kill-pane", "-t", pane] for pane in surplus),
            ["resize-window", *window, "-x", str(grid.width), "-y", str(grid.height)],
            ["select-layout", *window, grid.layout],
            ["set-option", "-w", *window, "window-size", "latest" if grid.is_on_screen else "manual"],
            ["set-option", "-w", *window, "@podctl-panes", grid.layout[:4]],
        )
        self._tmux.run(["select-pane", "-t", self._panes()[0].id])

    def _start(self, workers: Sequence[Worker], probed: Outcomes[list[str]]) -> dict[int, UserError]:
        """Start the panes. Retry any that dies before logging in, for as long as others make progress."""
        ids = {pane.worker: pane.id for pane in self._panes()}
        for index, error in probed.errors.items():
            message = printable(f"{error.message} `podctl attach` tries again.")
            self._tmux.run(
                *_respawn(ids[index], index, "", ["sh", "-c", 'printf "%s\\n" "$0"; exit 1', message])
            )
        waiting, tries = set(probed.values), 0
        while waiting and tries < _TRIES_WITHOUT_PROGRESS:
            for gateway in {workers[index].gateway for index in waiting}:
                if gateway:
                    open_gateway(gateway)
            commands: list[Command] = []
            for index in sorted(waiting):
                commands += _respawn(
                    ids[index], index, self._fingerprint(workers[index]), probed.values[index]
                )
            self._tmux.run(*commands)
            failed = self._wait_for(waiting)
            tries = tries + 1 if failed == waiting else 0
            waiting = failed
        return dict.fromkeys(waiting, WorkError("its pane's ssh did not log in.", hint="The pane says why."))

    def _wait_for(self, started: set[int]) -> set[int]:
        """Wait for the panes to log in, and return the workers whose panes died. Leave slow ones running."""
        deadline = time.monotonic() + _SECONDS_TO_CONNECT
        while True:
            unconnected = [pane for pane in self._panes() if pane.worker in started and not pane.is_connected]
            if all(pane.is_dead for pane in unconnected) or time.monotonic() > deadline:
                return {pane.worker for pane in unconnected if pane.is_dead and pane.worker is not None}
            time.sleep(0.1)


def _respawn(pane: str, worker: int, digest: str, command: Sequence[str]) -> list[Command]:
    target = ["-t", pane]
    variables = [f"-e{name}={value}" for name, value in os.environ.items() if _is_inherited(name)]
    return [
        ["set-option", "-p", *target, "@podctl-connected", "0"],
        ["set-option", "-p", *target, "@podctl-fingerprint", digest],
        ["respawn-pane", "-k", *target, *variables, *_WRAPPER, *command],
        ["select-pane", *target, "-T", f"worker {worker}"],
    ]


def _is_inherited(name: str) -> bool:
    return name.startswith(_INHERITED) and not re.search("TOKEN|PASSWORD|SECRET", name)
