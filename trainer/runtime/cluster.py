"""Join the other workers' processes, and exchange small values with them outside the devices."""

import functools
import itertools
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax

# JAX has no public API for its coordination service, or for choosing the address of CPU collectives.
# The lock pins JAX, and the tests run both of its versions.
from jax._src import distributed, xla_bridge
from jaxlib import _jax

from trainer.runtime.heartbeat import Heartbeat
from trainer.spec.errors import RequestError

T = TypeVar("T")

# Another process may be listing a large data set or compiling. The runners detect one that has died.
_WAIT_MILLISECONDS = 3_600_000


@dataclass(frozen=True)
class Membership:
    """This process's place in the run."""

    worker: int = 0
    process_id: int = 0
    process_count: int = 1
    coordinator: str | None = None  # host:port, on the machine of process 0
    address: str | None = None  # where the other workers reach this one

    @classmethod
    def from_environment(cls) -> "Membership":
        try:
            process_id = int(os.environ.get("PODCTL_PROCESS_ID", 0))
            return cls(
                worker=int(os.environ.get("PODCTL_WORKER", process_id)),
                process_id=process_id,
                process_count=int(os.environ.get("PODCTL_PROCESS_COUNT", 1)),
                coordinator=os.environ.get("PODCTL_COORDINATOR"),
                address=os.environ.get("PODCTL_ADDRESS"),
            )
        except ValueError as error:
            raise RequestError(
                f"PODCTL_WORKER and PODCTL_PROCESS_* must be whole numbers: {error}."
            ) from None


def keep_programs_identical(platform: str) -> None:
    """Call before compiling. In JAX 0.12 CPU collectives wait for ever if the programs' fingerprints differ.

    A fingerprint covers the source's paths, which differ with each worker's home, and changes when a
    program comes from JAX's compilation cache, which only some processes may hit.
    """
    jax.config.update("jax_hlo_source_file_canonicalization_regex", ".*/")
    if platform == "cpu" and jax.process_count() > 1:
        jax.config.update("jax_enable_compilation_cache", False)


class Cluster:
    """Every process must make the same calls in the same order."""

    def __init__(self, membership: Membership, heartbeat: Heartbeat | None = None) -> None:
        self.worker, self._membership = membership.worker, membership
        self._heartbeat = heartbeat or Heartbeat()
        self._rounds = itertools.count()
        self._client: Any = None
        if membership.process_count > 1:
            with self._heartbeat.waiting():
                self._connect()

    @classmethod
    @functools.cache
    def for_user_program(cls) -> "Cluster":
        """Return the cluster that a user's program has set up itself with `jax.distributed`, if any."""
        cluster = cls(Membership())
        cluster._membership = Membership(process_id=jax.process_index(), process_count=jax.process_count())
        cluster._client = distributed.global_state.client if jax.process_count() > 1 else None
        return cluster

    @property
    def is_leader(self) -> bool:
        return self._membership.process_id == 0

    def broadcast(self, produce: Callable[[], T]) -> T:
        """Return the leader's JSON value on every process. Only the leader calls `produce`."""
        if self._client is None:
            return produce()
        key = f"podctl/{next(self._rounds)}"
        if self.is_leader:
            self._client.key_value_set(key, json.dumps(produce()))
        with self._heartbeat.waiting():
            return json.loads(self._client.blocking_key_value_get(key, _WAIT_MILLISECONDS))

    def gather(self, value: T) -> list[T]:
        """Return every process's JSON value, once all have arrived."""
        if self._client is None:
            return [value]
        folder = f"podctl/{next(self._rounds)}"
        self._client.key_value_set(f"{folder}/{self._membership.process_id:08}", json.dumps(value))
        self._wait_at(f"{folder}/written")
        values = [json.loads(text) for _, text in sorted(self._client.key_value_dir_get(folder))]
        self._wait_at(f"{folder}/read")
        if self.is_leader:
            self._client.key_value_delete(f"{folder}/")
        return values

    def has_any(self, topic: str, answer: bool) -> bool:
        """Return whether any process's answer is True. Only a process that answers False waits.

        A process must always give the same answer for a topic. In return, this may be called in any order.
        """
        if self._client is None:
            return answer
        self._client.key_value_set(
            f"podctl/{topic}/{self._membership.process_id}", json.dumps(answer), allow_overwrite=True
        )
        keys = (f"podctl/{topic}/{process}" for process in range(self._membership.process_count))
        return answer or any(
            json.loads(self._client.blocking_key_value_get(key, _WAIT_MILLISECONDS)) for key in keys
        )

    def wait_for_all(self) -> None:
        if self._client is not None:
            self._wait_at(f"podctl/{next(self._rounds)}")

    def leave(self) -> None:
        self._heartbeat.begin("leaving", is_waiting=True)
        if self._client is not None:
            jax.distributed.shutdown()

    def _wait_at(self, barrier: str) -> None:
        with self._heartbeat.waiting():
            self._client.wait_at_barrier(barrier, _WAIT_MILLISECONDS)

    def _connect(self) -> None:
        member = self._membership
        if member.coordinator is None:
            raise RequestError("PODCTL_COORDINATOR is not set.", hint="Set it to HOST:PORT of process 0.")
        # That service swallows SIGTERM. The loop handles the signal itself.
        jax.config.update("jax_enable_preemption_service", False)
        jax.distributed.initialize(
            member.coordinator,
            member.process_count,
            member.process_id,
            cluster_detection_method="deactivate",
            coordinator_bind_address=member.coordinator,
        )
        self._client = distributed.global_state.client
        if member.address:
            # Gloo would listen where the host name resolves: often loopback on a server, the LAN on a laptop.
            collectives = _jax.make_gloo_tcp_collectives(self._client, hostname=member.address)
            factory = functools.partial(xla_bridge.make_cpu_client, collectives)
            xla_bridge.register_backend_factory("cpu", factory, priority=0, fail_quietly=False)
