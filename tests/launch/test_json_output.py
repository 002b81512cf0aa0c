"""`--json` on the commands that start runs: standard output is their status, and nothing else."""

import json

import pytest

pytestmark = pytest.mark.slow


def test_a_programs_output_goes_to_standard_error_and_its_failure_is_in_the_status(podctl):
    line = '[ -e again ] || { touch again; echo hello; [ "$PODCTL_WORKER" != 0 ] || exit 3; }'

    failed = podctl.attempt("launch", "--pod", "local:1", "--name", "own", "--json", "--", line)

    assert (failed.code, json.loads(failed.stdout)) == (1, podctl.status("own"))
    assert json.loads(failed.stdout)["state"] == "failed"
    assert "[0] hello" in failed.stderr
    assert podctl.json("resume", "own", "--json")["state"] == "succeeded"


def test_a_detached_launch_gives_the_name_that_podctl_chose_and_a_refused_one_prints_nothing(podctl):
    going = podctl.json("launch", "--pod", "local:1", "--detach", "--json", "--", "sleep 600")
    queued = podctl.json("launch", "--name", "next", "--queue", "--json", "--", "true")
    refused = podctl.attempt("launch", "--name", "next", "--queue", "--json", "--", "true")

    assert (going["exit_status"], queued["state"]) == (None, "queued")
    assert (refused.code, refused.stdout) == (2, "")
    podctl("stop", "next")
    assert "stopped" in podctl("stop", going["run"], "--force")


@pytest.mark.long
def test_a_run_whose_data_ends_first_says_why_it_is_shorter(podctl, recipe):
    options = [
        "--set",
        "data.epochs=1",
        "--set",
        "data.sources.0.keep_probability=0.1",
        "--set",
        "train.steps=900",
    ]

    status = podctl.json("launch", recipe, "--pod", "local:1", "--json", *options)

    assert status["step"] == status["steps"] < 900
    assert "The data's epochs end before train.steps, so the run ends with them." in status["notes"]


@pytest.mark.long
def test_a_sweep_gives_a_list_even_of_one_trial_and_a_branch_gives_one_run(podctl, recipe):
    (trial,) = podctl.json(
        "sweep", recipe, "--pod", "local:1", "--name", "one", "--grid", "train.steps=3", "--json"
    )
    branch = podctl.json("branch", "one-1", "--name", "more", "--set", "train.steps=5", "--json")

    assert (trial["run"], trial["state"], trial["step"]) == ("one-1", "succeeded", 3)
    assert (branch["run"], branch["state"], branch["step"]) == ("more", "succeeded", 5)
