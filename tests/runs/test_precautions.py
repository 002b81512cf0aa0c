"""Restarts that go without podctl's XLA flags or without the compile cache, and those that must not."""

import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from podctl.remote.worker.coordination.precautions import PrecautionChooser
from podctl.remote.worker.protocol import verdict
from podctl.remote.worker.runner.diagnosis import Exit, diagnose, note_part_of_xla
from tests.support.cli import ROOT
from tests.support.stand_in import assert_only_servers_run, begin, causes

FLAGS = "--xla_tpu_enable_async_collective_fusion=true --xla_enable_async_all_gather=true"
# These have the words of libtpu and Abseil, from public reports.
UNKNOWN = "ERROR: Unknown command line flag 'xla_enable_async_all_gather'"
ILLEGAL = "ERROR: Illegal value 'true' specified for flag 'xla_enable_async_all_gather'"
RETIRED = "ERROR: Accessing retired flag 'xla_enable_async_all_gather'"
UNSUPPORTED = (
    "JAX finds no TPU device: Unable to initialize backend 'tpu': FAILED_PRECONDITION: Continuation fusion "
    "for AllGather is enabled on platform ghostlite (variant: ), but it is not supported/recommended on "
    "platforms other than TPU v5e. Please disable it with xla_tpu_enable_async_collective_fusion=false"
)
NO_MEMORY = "The train step does not fit in a device's memory: Ran out of memory in memory space hbm."
# Each process logs what it was started with. Worker 1 then fails in a given way in each of its first lives.
PROGRAM = """
flags, anew = os.environ.get("LIBTPU_INIT_ARGS"), os.environ["PODCTL_COMPILE_ANEW"]
print("flags" if flags else "none", "anew" if anew else "cached")
emit("phase", phase="compiling")
def refuse(): emit("phase", phase="joining"); sys.exit({unknown!r})
def crash(): os.kill(os.getpid(), signal.SIGSEGV)
def kill(): os.kill(os.getpid(), signal.SIGKILL)
if worker == 1:
    exec([*{fates!r}, "step()"][life])
"""


def failure(status=1, *, phase="compiling", lines=(), error=None, is_final=False):
    latest = {"phase": {"phase": phase}}
    if error:
        latest["error"] = {"message": error, "hint": None, "is_explained": False, "is_final": is_final}
    ended = Exit(status, set(), latest, list(lines), ROOT, "")
    outcome = diagnose(0, ended)
    note_part_of_xla(outcome, ended, [FLAGS])
    return outcome


def flags_in_rounds(failures):
    """Whether each restart has the flags. A failure comes with whether its round took a step."""
    chooser, rounds = PrecautionChooser(has_flags=True), []
    for culprit, has_stepped in failures:
        chooser.drop_flags_after(culprit, has_stepped=has_stepped)
        rounds.append(not chooser.for_restart(culprit, has_stepped=has_stepped)["is_without_flags"])
    return rounds


REFUSALS = [
    failure(phase="joining", lines=[UNKNOWN]),
    failure(phase="joining", lines=[ILLEGAL]),
    failure(phase="joining", error=UNSUPPORTED),
    failure(-signal.SIGABRT, lines=[UNKNOWN, "Failed to disconnect from coordination service"]),
]
IN_XLA = [failure(-signal.SIGSEGV), failure(error="JaxRuntimeError: INTERNAL: RET_CHECK failure")]
UNRELATED = [
    failure(-signal.SIGKILL),
    failure(error="KeyError: 'text'", lines=[RETIRED, f"LIBTPU_INIT_ARGS={FLAGS}"]),
    failure(phase="joining", lines=["Unknown flag in XLA_FLAGS: --xla_of_the_user"]),
    failure(phase="joining", error="JAX finds no TPU device: ABORTED: The TPU is already in use"),
    failure(-signal.SIGABRT, phase="joining"),
    failure(-signal.SIGABRT, lines=["Terminating process because the JAX distributed service detected"]),
    failure(2, error="model.dim must be positive."),
    verdict.outcome(0, verdict.HUNG, "stood still."),
]


@given(st.lists(st.sampled_from(UNRELATED)), st.sampled_from(REFUSALS), st.lists(st.sampled_from(IN_XLA)))
def test_only_a_refusal_drops_the_flags_at_once_and_then_for_good(before, refusal, after):
    rounds = flags_in_rounds((culprit, False) for culprit in [*before, refusal, *after])
    assert rounds == [True] * len(before) + [False] * (1 + len(after))


@given(st.sampled_from(UNRELATED + IN_XLA), st.lists(st.sampled_from(UNRELATED + IN_XLA + REFUSALS)))
def test_flags_with_which_a_step_was_taken_are_never_dropped(first, later):
    assert all(flags_in_rounds([(first, True), *((culprit, False) for culprit in later)]))


@pytest.mark.parametrize("crash", IN_XLA)
def test_a_repeated_failure_in_xla_gets_one_try_without_flags_which_come_back_if_it_fails_too(crash):
    assert flags_in_rounds([(crash, False)] * 6) == [True, False, True, True, True, True]
    assert flags_in_rounds([(crash, False), (UNRELATED[0], False)] * 2) == [True] * 4
    assert flags_in_rounds([(crash, False), (crash, False), (crash, True)]) == [True, False, False]


def test_a_step_that_does_not_fit_is_tried_without_flags_before_the_run_gives_up():
    assert flags_in_rounds([(failure(error=NO_MEMORY, is_final=True), False)]) == [False]


@pytest.mark.parametrize(
    ("culprit", "before_a_step", "after_a_step"),
    [
        (failure(-signal.SIGSEGV), True, True),
        (failure(error="TypeError: Argument types differ"), True, False),
        (verdict.outcome(0, verdict.HUNG, "stood still."), True, False),
        (failure(-signal.SIGKILL), False, False),
        (failure(phase="joining", error="JAX finds no TPU device"), False, False),
    ],
)
def test_a_restart_compiles_anew_only_if_a_program_may_be_at_fault(culprit, before_a_step, after_a_step):
    chooser = PrecautionChooser(has_flags=False)
    choices = [
        chooser.for_restart(culprit, has_stepped=stepped)["compiles_anew"] for stepped in (False, True)
    ]
    assert choices == [before_a_step, after_a_step]


@pytest.mark.usefixtures("three_bare_workers")
@pytest.mark.parametrize(
    ("fates", "budget", "lives", "left"),
    [
        (["refuse()"], 0, ["flags cached", "none cached"], 0),
        (["refuse()", "step(); kill()"], 2, ["flags cached", "none cached", "none cached"], 1),
        (["crash()", "crash()"], 2, ["flags cached", "flags anew", "none anew"], 1),
        (["kill()", "step(); crash()"], 2, ["flags cached", "flags cached", "flags anew"], 0),
    ],
)
def test_every_worker_restarts_with_the_same_precautions_and_no_client(podctl, fates, budget, lives, left):
    program = PROGRAM.format(unknown=UNKNOWN, fates=fates)
    begin(program, xla_flags={"LIBTPU_INIT_ARGS": FLAGS}, max_restarts=budget)
    assert_only_servers_run(podctl)

    status, log = podctl.status("job"), podctl("logs", "job").splitlines()

    assert (status["state"], status["restarts"], status["restarts_left"]) == ("succeeded", len(fates), left)
    started = [
        [line[4:] for line in log if line.startswith((f"[{n}] flags", f"[{n}] none"))] for n in range(3)
    ]
    # Another worker may be killed before it has printed.
    assert (started[1], started[0][-1], started[2][-1]) == (lives, lives[-1], lives[-1])
    were_dropped = lives[-1].startswith("none")
    assert status["refused_flags"] == (FLAGS if were_dropped else None)
    assert sum("podctl's XLA flags" in cause for cause in causes(status)) == were_dropped
    assert sum("podctl's XLA flags" in warning for warning in status["warnings"]) == were_dropped
