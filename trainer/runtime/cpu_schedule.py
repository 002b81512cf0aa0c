"""A compiler pass that keeps the collectives of a CPU program from overlapping.

XLA's CPU runtime starts a device's collectives in the order of the schedule, and matches them between
devices by their kind alone. But it waits only for a loop to start, and not to end. So a later collective
that does not depend on a loop races with those inside it, and the two may swap their data.

This pass moves each such collective ahead of the loop. Two independent loops cannot be ordered in that way,
so one must be made to depend on the other with `sharding.after`.
"""

import functools
import re
from typing import Any

import jax
from jax.extend import xla
from jax.sharding import AbstractMesh, Mesh
from jaxlib import _hlo

_COLLECTIVES = ("kAllGather", "kAllReduce", "kAllToAll", "kCollectivePermute", "kReduceScatter")
_LOOPS = ("kWhile", "kCall", "kConditional")  # The runtime treats all three alike.
# An instruction's text names its operands, its control predecessors and the computations that it calls.
_NAME = re.compile(r"%([\w.-]+)")


@functools.cache
def order_collectives() -> None:
    """Add the pass to all later compiles for CPUs."""
    stage = xla.PipelineStage.POST_SCHEDULER
    xla.register_hlo_module_transformation(_rescheduled, name="podctl", stage=stage, platforms="cpu")


def is_rescheduled(mesh: AbstractMesh) -> bool:
    return mesh.size > 1 and mesh.abstract_device is not None and mesh.abstract_device.platform == "cpu"


def donated(mesh: Mesh, argument: int) -> tuple[int, ...]:
    """Return `donate_argnums` for a program on this mesh.

    Before JAX 0.12, a program that a pass has changed forgets its donations, but may still overwrite them.
    """
    return () if is_rescheduled(mesh.abstract_mesh) and jax.__version_info__ < (0, 12) else (argument,)


def _rescheduled(serialized: bytes) -> bytes | None:
    module = _hlo.HloModule.from_serialized_hlo_module_proto(serialized)
    schedule = module.schedule()
    computations = {computation.name: computation for computation in module.make_nonfusion_computations()}

    @functools.cache
    def kinds_in(name: str) -> frozenset[str]:
        return frozenset().union(*map(kinds_of, computations[name].instructions()))

    def kinds_of(instruction: Any) -> frozenset[str]:
        if (opcode := instruction.opcode.name) in _LOOPS:
            called = computations.keys() & _NAME.findall(instruction.to_string())
            return frozenset().union(*map(kinds_in, called))
        return frozenset({opcode}.intersection(_COLLECTIVES))

    is_changed = False
    for computation in computations.values():
        candidates = (member for member in computation.instructions() if member.opcode.name in _LOOPS)
        if loops := {loop.name: kinds for loop in candidates if (kinds := kinds_of(loop))}:
            schedule.set_sequence(computation, _with_loops_last(schedule.sequence(computation), loops))
            is_changed = True
    if not is_changed:
        return None
    module.set_schedule(schedule)
    return module.as_serialized_hlo_module_proto()


def _with_loops_last(sequence: list[Any], loops: dict[str, frozenset[str]]) -> list[Any]:
    """Start each loop after all that does not wait for it. `loops` has the kinds of their collectives."""
    awaited: dict[str, set[str]] = {}  # the loops that must end before an instruction's result is known
    for instruction in sequence:
        name, inputs = instruction.name, _NAME.findall(instruction.to_string())
        earlier = set[str]().union(*(awaited.get(source, ()) for source in inputs))
        if name in loops:
            if any(loops[name] & loops[other] for other in awaited.keys() & loops.keys() - earlier):
                raise ValueError(
                    "Two loops with collectives are independent, and on CPUs they could swap their data. "
                    "Make one depend on the other's result, or use one device."
                )
            earlier.add(name)
        awaited[name] = earlier
    # A loop counts itself, and so comes first among the instructions that wait for as many loops.
    return sorted(sequence, key=lambda member: (len(awaited[member.name]), member.name not in loops))
