"""`eval` and `generate` from the shell, on one machine and over a pod, and `eval` in a recipe."""

import json
import shutil

import numpy as np
import pytest

from tests.support.checkpoints import save_random_model
from tests.support.cli import wait_for, write
from tests.support.hub import Hub
from tests.support.json_reference import undocumented
from tests.support.peer import SMOL
from tests.support.tasks import KINDS, task_yaml, write_tasks

pytestmark = pytest.mark.slow
# The harness seeds and draws from the same generators.
SHUFFLE = """
import random
def shuffle(record):
    words = record["text"].split()
    random.shuffle(words)
    return {"text": " ".join(words)}
"""
KEEP_ANSWERS = """
process_results: !function own.each
metric_list: [{metric: answers, aggregation: !function own.every, higher_is_better: true}]
"""
OWN = "def each(doc, results):\n    return {'answers': results}\n\ndef every(answers):\n    return answers\n"


def values(scores):
    return {(each["step"], each["task"], each["metric"]): each["value"] for each in scores}


@pytest.mark.long
def test_a_recipe_scores_as_it_trains_with_the_same_losses_and_the_scores_stay_with_the_run(podctl, recipe):
    write_tasks(podctl.folder / "tasks", is_relative=True)
    write(podctl.folder, {"own.py": SHUFFLE})
    launch = ["launch", recipe, "--pod", "local", "--set", "data.sources.0.transform=own.py:shuffle"]
    launch += ["--set", "train.steps=10", "--set", "mesh={context: 2}"]
    podctl(*launch, "--name", "plain")
    wanted = "eval={tasks: 'choices, rolling,capitals', every: 4, include_path: tasks, length: 96}"

    podctl(*launch, "--name", "job", "--set", wanted, "--detach")
    shutil.move(podctl.folder / "tasks", podctl.folder / "moved")  # The workers have their own copies.
    status = podctl.wait_until_ended("job")

    rows = podctl.metrics("job")
    assert [row["loss"] for row in rows] == podctl.losses("plain")
    assert not undocumented(rows[-1], "metrics")
    bits = {row["step"]: row["eval/rolling/bits_per_byte"] for row in rows if "eval/choices/acc" in row}
    assert (list(bits), bits[10] < bits[4]) == ([4, 8, 10], True)
    assert ["was cut off, to fit in 96" in warning for warning in status["warnings"]] == [True]
    assert values(status["scores"])[10, "rolling", "bits_per_byte"] == bits[10]

    command = ["eval", "job", "--tasks", "rolling,capitals", "--include-path", "moved", "--length", 96]
    results = podctl.json(*command, "--json")["results"]
    assert results["rolling"]["bits_per_byte,none"] == pytest.approx(bits[10], abs=1e-4)
    table = podctl(
        "eval", "job", "--tasks", "choices", "--include-path", "moved", "--num-fewshot", 1, "--length", 300
    )
    assert table.split()[5:8] == ["choices", "1", "acc"]
    assert f"rolling at step 10: byte_perplexity {2 ** bits[10]:.1f}"[:-2] in podctl("status", "job")
    assert "(1-shot, float32)" in podctl("status", "job")
    podctl("report", "job")
    page = (podctl.folder / "job.html").read_text()
    assert ("<td>10<td>choices<td>1<td>acc_norm" in page, "<b>eval/choices/acc</b>" in page) == (True, True)
    scores = podctl.status("job")["scores"]
    elsewhere = {"PODCTL_HOME": str(podctl.folder / "elsewhere")}
    seen = podctl.json("status", podctl.home / "checkpoints/job", "--json", **elsewhere)["scores"]
    assert (len(scores), seen) == (7, scores)


@pytest.mark.long
def test_smollm2_answers_each_request_on_two_workers_as_on_one_device(podctl):
    folder = write_tasks(podctl.folder / "tasks")
    for name in KINDS:
        plain = task_yaml(name, name, folder / f"{name}.jsonl").partition("metric_list")[0]
        write(folder, {f"{name}.yaml": plain + KEEP_ANSWERS, "own.py": OWN})
    command = ["eval", SMOL, "--tasks", ",".join(KINDS), "--include-path", "tasks", "--length", 64, "--json"]

    alone, on_pod = podctl.json(*command)["results"], podctl.attempt(*command, "--pod", "local:2")

    assert "Sharded over 2 x cpu in float32; mesh: data 1, fsdp 2" in on_pod.stderr, on_pod
    together = json.loads(on_pod.stdout)["results"]
    assert together["capitals"] == alone["capitals"]
    assert "Lima" in str(alone["capitals"])
    for name in ("choices", "rolling"):
        found, expected = (np.concatenate(each[name]["answers,none"]) for each in (together, alone))
        np.testing.assert_allclose(found, expected, atol=1e-3)
    podctl.assert_nothing_runs()


@pytest.mark.long
def test_a_pod_generates_and_measures_perplexity_as_one_device_does_even_beside_a_run(podctl, recipe):
    model = save_random_model(podctl.folder / "model", model={"experts": 4, "shared_experts": 1})
    podctl("launch", "--pod", "local", "--name", "busy", "--detach", "--", "sleep 600")
    pod = ["--pod", "local", "--cpu-devices", 2]
    generate = ["generate", model, "Once", "--max-tokens", 12, "--temperature", 1, "--seed", 5]
    measure = ["eval", model, "corpus.jsonl", "--length", 50, "--rows", 9, "--json"]

    assert podctl(*generate, *pod) == podctl(*generate) != "\n"
    on_pod, alone = podctl.json(*measure, *pod), podctl.json(*measure)
    assert on_pod == {
        key: pytest.approx(value, rel=1e-4) if isinstance(value, float) else value
        for key, value in alone.items()
    }
    assert podctl.status("busy")["state"] == "running"


@pytest.mark.long
def test_a_task_that_fails_costs_no_training_and_a_stop_does_not_wait_for_one(podctl, recipe):
    folder = write_tasks(podctl.folder / "tasks")
    slow = f"""
import pathlib, signal, time
calls, signals = [], []
def text(doc):
    calls.append(doc)
    if len(calls) == 3:
        raise KeyError("typo")
    if len(calls) == 4:
        trainers = signal.getsignal(signal.SIGTERM)
        signal.signal(signal.SIGTERM, lambda *facts: signals.append(trainers(*facts)))
        pathlib.Path("{folder}/scoring").touch()
        while not signals:
            time.sleep(0.1)
    return doc["story"]
"""
    task = task_yaml("choices", "choices", "choices.jsonl").replace('"{{story}}"', "!function own.text")
    write(folder, {"choices.yaml": task, "own.py": slow})
    launch = ["launch", recipe, "--pod", "local", "--name", "job", "--set", "eval.include_path=tasks"]
    assert "Did you mean 'choices'?" in podctl.fails(
        2, *launch[:4], *launch[6:], "--set", "eval.tasks=choises"
    )

    podctl(*launch, "--set", "eval={tasks: [choices], every: 2, length: 256}", "--detach")
    wait_for((folder / "scoring").exists)
    podctl("stop", "job")

    status = podctl.status("job")
    assert (status["state"], status["checkpoint_step"], status["scores"]) == ("stopped", 4, [])
    assert "Step 2 was not scored. The harness failed on a task: KeyError: 'typo'" in status["warnings"][0]
    assert "Step 4 was not scored, so that the run can save" in status["warnings"][1]


@pytest.mark.long
def test_stock_tasks_whose_data_is_out_of_reach_are_named_and_so_are_options_without_effect(podctl):
    model = save_random_model(podctl.folder / "model")
    with Hub() as hub:
        podctl.variables |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(podctl.folder / "hf")}
        complaint = podctl.fails(1, "eval", model, "--tasks", "hellaswag,gsm8k")
    assert "Cannot reach the data of the task hellaswag, Rowan/hellaswag" in complaint
    for arguments, message in (
        ([], "nothing to score"),
        (["a.txt", "--limit", 3], "--limit has no effect without --tasks"),
        (["--tasks", "a", "--rows", 3], "--rows has no effect without a SOURCE"),
        (["--tasks", "a", "--include-path", "nowhere"], "nowhere is not a folder"),
        (["--tasks", "a", "--platform", "cpu"], "need a pod"),
    ):
        assert message in podctl.fails(2, "eval", model, *arguments)


def test_a_task_name_that_is_not_text_is_refused_like_a_recipes(podctl, refusal):
    model = save_random_model(podctl.folder / "model")
    assert "--tasks: tasks.0: should be a valid string" in refusal("eval", str(model), "--tasks", "\udcff")
