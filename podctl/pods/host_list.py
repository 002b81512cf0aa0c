"""A pod made of any machines that the user's own `ssh` reaches."""

import getpass
import re
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from podctl.pods.host_names import Host, parse_host
from podctl.pods.pod import Pod, Worker
from trainer.spec.errors import RequestError, WorkError


class HostListPod(Pod):
    @property
    def size(self) -> int:
        return len(self.settings.hosts)

    def workers(self) -> list[Worker]:
        with ThreadPoolExecutor(8) as pool:
            return list(pool.map(self._resolve, range(self.size), map(parse_host, self.settings.hosts)))

    def describe_workers(self) -> list[Worker]:
        return self.workers()

    def remove(self) -> None:
        shutil.rmtree(self.folder)

    def _resolve(self, index: int, host: Host) -> Worker:
        listed = self._ask_ssh(host)
        options = {key: values[0] for key, values in listed.items()}
        address, port, user = options["hostname"], int(options["port"]), options["user"]
        tokens = {"h": address, "p": str(port), "r": user, "n": host.name, "d": str(Path.home()), "%": "%"}

        def expand(text: str) -> str:
            return re.sub(
                r"%(.)", lambda token: {**tokens, "u": getpass.getuser()}.get(token[1], token[0]), text
            )

        def existing(paths: list[str]) -> tuple[Path, ...]:
            return tuple(filter(Path.is_file, (Path(expand(path)).expanduser() for path in paths)))

        proxy = options.get("proxycommand", "none")
        return Worker(
            index=index,
            address=address,
            port=port,
            user=user,
            identity_files=(self.settings.identity,)
            if self.settings.identity
            else existing(listed.get("identityfile", [])),
            known_hosts=self.folder / "known_hosts",
            host_key_alias=options.get("hostkeyalias") or (address if port == 22 else f"[{address}]:{port}"),
            users_known_hosts=existing(options.get("userknownhostsfile", "").split()),
            use_agent=options.get("identityagent") != "none",
            proxy_command=expand(proxy)
            if proxy != "none"
            else self._jump(options.get("proxyjump"), address, port),
            internal_address=self.settings.coordinator if index == 0 else None,
        )

    def _ssh(self) -> list[str]:
        return ["ssh", "-F", str(self.settings.ssh_config)] if self.settings.ssh_config else ["ssh"]

    def _ask_ssh(self, host: Host) -> dict[str, list[str]]:
        """paramiko's own reading of ssh_config silently skips `Include` and more, so ask `ssh -G`."""
        login = [*(["-l", host.user] if host.user else []), *(["-p", str(host.port)] if host.port else [])]
        try:
            answer = subprocess.run(
                [*self._ssh(), "-G", "-T", *login, host.name],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
            )
        except FileNotFoundError:
            raise WorkError(
                "A host-list pod needs the `ssh` command.", hint="Install OpenSSH's client."
            ) from None
        if answer.returncode:
            raise RequestError(f"ssh cannot resolve {host.name}: {answer.stderr.strip()}")
        options: dict[str, list[str]] = {}
        for line in answer.stdout.splitlines():
            key, _, value = line.partition(" ")
            options.setdefault(key, []).append(value)
        return options

    def _jump(self, jumps: str | None, address: str, port: int) -> str | None:
        if jumps in (None, "none"):
            return None
        *earlier, last = str(jumps).split(",")
        through = ["-J", ",".join(earlier)] if earlier else []
        target = f"ssh://{last.removeprefix('ssh://')}"
        return shlex.join(
            [*self._ssh(), "-o", "BatchMode=yes", *through, "-W", f"[{address}]:{port}", target]
        )
