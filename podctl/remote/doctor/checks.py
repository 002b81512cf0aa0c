"""Examine every worker, say what is wrong and how to fix it, and free an accelerator that is held."""

import secrets
import time
from collections.abc import Iterable, Iterator, Mapping

from podctl.pods.pod import Pod
from podctl.remote.agents.agent import Agent
from podctl.remote.agents.fleet import Fleet
from podctl.remote.doctor.findings import Finding, Level, exec_line, grouped, tpu_findings
from podctl.remote.ranges import group_workers, name_workers
from podctl.remote.worker.protocol import calls
from podctl.remote.worker.protocol.facts import HealthFacts, TpuHolder

_TOO_LITTLE_DISK, _LITTLE_DISK = 2 << 30, 10 << 30
_CLOCK_SECONDS = 2
# Each worker tests worker 0 and this many after itself. That is every pair in a pod of up to 16 workers.
_NEIGHBOURS = 15


class _WorkerFacts(HealthFacts):
    clock_ahead: float


class Doctor:
    def __init__(self, pod: Pod, fleet: Fleet, only: Iterable[int]) -> None:
        self._pod, self._fleet, self._only = pod, fleet, list(only)
        self._token = secrets.token_hex(8)
        self._facts: Mapping[int, _WorkerFacts] = {}

    def examine(self) -> list[Finding]:
        outcomes = self._fleet.each(self._examine_one, self._only)
        self._facts = facts = outcomes.values
        unreachable = group_workers(
            {index: (error.message, error.hint) for index, error in outcomes.errors.items()}
        )
        free = min((fact["free_bytes"] for fact in facts.values()), default=0)
        checks = {
            "login": (
                (Finding("login", "problem", workers, *error) for error, workers in unreachable.items()),
                "reached",
            ),
            "disk": (self._disk(), f"{free / 2**30:.0f} GiB or more free"),
            "clock": (self._clock(), f"within {_CLOCK_SECONDS} s of this machine's"),
            "versions": (self._versions(), "the same everywhere"),
            "network": (self._network(), "the workers reach each other"),
            "tpu": (
                tpu_findings(self._pod.name, facts, should_have_tpus=bool(self._pod.settings.accelerator)),
                "free" if any(fact["tpu_chips"] for fact in facts.values()) else "none, and no lock",
            ),
        }
        findings = []
        for check, (problems, ok_message) in checks.items():
            findings += list(problems) or ([Finding(check, "ok", list(facts), ok_message)] if facts else [])
        return findings

    def holders_to_end(self) -> dict[int, list[TpuHolder]]:
        """Return the TPU holders that `fix` ends. It spares live runs, which `podctl stop` lets save."""
        return {
            index: [holder for holder in fact["holders"] if holder["is_endable"] and not holder["run"]]
            for index, fact in self._facts.items()
        }

    def fix(self) -> list[str]:
        """Free the accelerators, and return a line for each thing that was done."""
        listed = self.holders_to_end()
        affected = [index for index, fact in self._facts.items() if listed[index] or fact["lock"]]
        done = self._fleet.each(
            lambda agent: agent.call(calls.free_accelerator, listed=listed[agent.worker.index]), affected
        ).values
        lines = [
            f"Ended pid {pid} on worker {index}." for index, result in done.items() for pid in result["ended"]
        ]
        if cleared := [index for index, result in done.items() if result["cleared"]]:
            lines.append(f"Removed the libtpu lock on {name_workers(cleared)}.")
        return lines

    def _examine_one(self, agent: Agent) -> _WorkerFacts:
        worker = agent.worker
        facts = agent.call(
            calls.examine, address=worker.internal_address, token=f"{self._token}{worker.index:08}"
        )
        before = time.time()
        remote = agent.call(calls.clock)
        # Count only the part of the difference that the round trip cannot explain.
        return {**facts, "clock_ahead": remote - min(max(remote, before), time.time())}

    def _disk(self) -> Iterator[Finding]:
        for faults, workers in grouped(self._facts, lambda fact: tuple(map(tuple, fact["unusable"]))):
            yield from (Finding("disk", "problem", workers, message, fix) for message, fix in faults)

        def low_space(fact: _WorkerFacts) -> tuple[Level, str] | None:
            level: Level = "problem" if fact["free_bytes"] < _TOO_LITTLE_DISK else "warning"
            message = f"only {fact['free_bytes'] / 2**30:.1f} GiB is free for {fact['fullest']}."
            return (level, message) if fact["free_bytes"] < _LITTLE_DISK else None

        for (level, message), workers in grouped(self._facts, low_space):
            command = exec_line(self._pod.name, workers, "du -sh ~/.podctl/* ~/.cache /tmp/tpu_logs")
            yield Finding("disk", level, workers, message, f"See what takes it: {command}")

    def _clock(self) -> Iterator[Finding]:
        def seconds_off(fact: _WorkerFacts) -> int | None:
            return round(fact["clock_ahead"]) if abs(fact["clock_ahead"]) > _CLOCK_SECONDS else None

        for seconds, workers in grouped(self._facts, seconds_off):
            message = f"{abs(seconds)} s {'ahead of' if seconds > 0 else 'behind'} this machine's clock."
            command = exec_line(self._pod.name, workers, "sudo timedatectl set-ntp true")
            fix = f"Set it from the network: {command}"
            all_differ = len(workers) == len(self._facts) > 1
            yield Finding("clock", "warning", workers, message, "Set this machine's." if all_differ else fix)

    def _versions(self) -> Iterator[Finding]:
        for name in sorted({name for fact in self._facts.values() for name in fact["versions"]}):
            by_version = group_workers(
                {index: fact["versions"].get(name, "missing") for index, fact in self._facts.items()}
            )
            usual, *unusual = sorted(by_version, key=lambda version: -len(by_version[version]))
            for version in unusual:
                message = f"{name} is {version}, and {usual} on {name_workers(by_version[usual])}."
                fix = "Install one version on all. The bundled trainer brings its own Python packages."
                yield Finding("versions", "warning", by_version[version], message, fix)

    def _network(self) -> Iterator[Finding]:
        fix = (
            "Let the workers reach each other on every TCP port. On Google Cloud that takes a firewall rule "
            "like default-allow-internal. On a host list, check --coordinator."
        )
        for (host, reason), workers in grouped(
            self._facts,
            lambda fact: (end["host"], end["error"]) if (end := fact["endpoint"])["error"] else None,
        ):
            yield Finding("network", "problem", workers, f"cannot listen at {host}: {reason}.", fix)
        endpoints = {
            index: (fact["endpoint"]["host"], port, f"{self._token}{index:08}")
            for index, fact in self._facts.items()
            if (port := fact["endpoint"]["port"])
        }
        ring = list(endpoints)
        peers = {
            index: sorted(
                {ring[0], *(ring[(place + step) % len(ring)] for step in range(1, _NEIGHBOURS + 1))} - {index}
            )
            for place, index in enumerate(ring)
        }

        def reach(agent: Agent) -> tuple[tuple[int, str], ...]:
            others = peers[agent.worker.index]
            faults = agent.call(calls.reach, targets=[endpoints[peer] for peer in others])
            return tuple((peer, fault) for peer, fault in zip(others, faults, strict=True) if fault)

        outcomes = self._fleet.each(reach, ring)
        blocked: dict[tuple[int, str], list[int]] = {}
        for index, faults in outcomes.values.items():
            for fault in faults:
                blocked.setdefault(fault, []).append(index)
        for (peer, reason), workers in sorted(blocked.items()):
            message = f"cannot reach worker {peer} at {self._facts[peer]['endpoint']['host']}: {reason}."
            yield Finding("network", "problem", workers, message, fix)
        for index, error in outcomes.errors.items():
            yield Finding("network", "problem", [index], error.message, error.hint)
