import pytest

from podctl.remote.worker.protocol import verdict
from podctl.remote.worker.runner.diagnosis import Exit, diagnose


@pytest.mark.parametrize(
    ("message", "culprit"),
    [
        (
            "Cannot save: AllGather failed: [external/gloo/gloo/transport/tcp/pair.cc:538] Read error",
            1,
        ),
        ("Cannot save step 15 to /runs/barrier: Permission denied", 0),
    ],
)
def test_a_save_that_fails_because_another_worker_died_is_not_blamed(tmp_path, message, culprit):
    error = {"error": {"message": message, "hint": None, "is_explained": True}}
    first, later = (
        diagnose(worker, Exit(status, set(), latest, [], tmp_path, ""))
        for worker, (status, latest) in enumerate([(1, error), (-9, {})])
    )
    assert verdict.decide([first, later], stop_requested=False)["culprit"]["worker"] == culprit
