"""`recipes/examples`, and the user's own code through a run's life."""

import shutil

import pytest

from tests.support.cli import ROOT
from tests.support.corpus import documents
from tests.support.hub import NAME, Hub
from tests.support.json_reference import undocumented
from tests.support.shards import encoded
from tests.support.wheels import wheel_of

pytestmark = [pytest.mark.slow, pytest.mark.long]
EXAMPLES = ROOT / "recipes/examples"


def settings(*texts):
    return [f"--set={text}" for text in texts]


def test_copies_of_adamw_and_the_layer_give_the_built_in_losses_on_two_workers_and_then_one(
    podctl, recipe, index
):
    (wheel := podctl.folder / "ownpackage-1.0-py3-none-any.whl").write_bytes(
        wheel_of("ownpackage", "1.0", ["ownpackage.py"])
    )
    index.add(wheel)
    shutil.copy(EXAMPLES / "optimizer.py", podctl.folder)
    text = (EXAMPLES / "layer.py").read_text() + "import ownpackage\n"
    (layer := podctl.folder / "layer.py").write_text(text)
    steady = ["--storage=runs", *settings("optimizer.schedule=constant")]
    own = settings(
        "model.layer=layer.py:Layer", "optimizer.factory=optimizer.py:adamw", "requirements=[ownpackage]"
    )
    podctl("launch", "--pod=local:1", recipe, "--name=built-in", *steady)
    podctl("launch", "--pod=local:2", recipe, "--name=own", *steady, *own, *settings("train.steps=10"))

    layer.write_text(text.replace("x = x +", "x = x -"))
    resumed = podctl("resume", "own", "--pod=local:1", *settings("train.steps=20"))

    assert f"keeps the files that it was launched with, though {layer} was edited" in resumed
    assert podctl.losses("own") == pytest.approx(podctl.losses("built-in"), abs=1e-5)
    assert "transformers cannot run" in podctl.fails(2, "export", "own", "out")
    assert podctl("generate", "own", "the", "--max-tokens=4") == podctl(
        "generate", "built-in", "the", "--max-tokens=4"
    )
    podctl("branch", "own@10", "--name=edited", *settings("train.steps=11"))
    assert "The branch uses the new code" in podctl.status("edited")["notes"][0]
    assert podctl.losses("edited")[-1] != pytest.approx(podctl.losses("own")[10], abs=1e-4)


@pytest.mark.parametrize("name", ["optimizer", "layer", "loss"])
def test_each_example_recipe_learns(podctl, recipe, name):
    small = settings(
        "train={steps: 12, batch_size: 4}",
        "optimizer.warmup_steps=1",
        "data={held_out: null, sequence_length: 32, sources: [{files: corpus.jsonl}]}",
        "model={layers: 1, remat: none}",
    )

    pod = ["--pod=local:2", *settings("optimizer.name=muon")] if name == "layer" else ["--pod=local:1"]

    podctl("launch", *pod, EXAMPLES / f"{name}.yml", "--name=job", *small)

    rows = podctl.metrics("job")
    assert rows[0]["loss"] > 5.4 > 5 > rows[-1]["loss"]
    assert not undocumented(rows[-1], "metrics")
    if name == "loss":
        assert podctl.status("job")["task_metrics"] == {
            key: rows[-1][key] for key in ("own/loss", "own/confident")
        }
        assert "own/confident" in podctl("status", "job")


def test_the_example_loop_streams_from_the_hub_and_resumes_exactly_on_another_pod(podctl):
    files = {f"en/train-{n}.json.gz": encoded(".json.gz", documents(90 + 10 * n, n)) for n in range(8)}
    files["en/validation-0.json.gz"] = encoded(".json.gz", documents(9, 99))
    source = f"{{hf: {NAME}, config: en, keep_probability: 0.9}}"
    data = f"data={{sources: [{source}], epochs: 1, lanes: 4, sequence_length: 64}}"
    loop = f"python loop.py '{data}' && test $STEPS = 999"  # A program that has succeeded is not resumed.
    options = ["--storage=runs", f"--code={EXAMPLES}", "--with-trainer"]
    with Hub() as hub:
        hub.commit(files)
        podctl.variables["HF_ENDPOINT"] = hub.url
        podctl("launch", "--pod=local:1", "--name=whole", *options, "--env=STEPS=999", "--", loop)
        podctl.fails(1, "launch", "--pod=local:2", "--name=parts", *options, "--env=STEPS=20", "--", loop)
        hub.commit({name: encoded(name, ["other"]) for name in files})
        podctl("resume", "parts", "--pod=local:4", "--env=STEPS=999")

    assert "Traceback" not in podctl("logs", "whole")
    whole = podctl.losses("whole")
    assert podctl.losses("parts") == pytest.approx(whole, abs=1e-4)
    assert 30 < len(whole) < 60
    assert whole[0] > 5.5 > 4 > whole[-10]


def test_a_fault_in_the_input_of_a_loop_ends_every_worker_at_once(podctl):
    loop = ["python", "loop.py", "data.sources=[{files: missing.txt}]"]
    podctl.fails(
        1, "launch", "--pod=local:2", "--name=job", f"--code={EXAMPLES}", "--with-trainer", "--", *loop
    )
    assert podctl("logs", "job").count("RequestError: No data file matches") == 2
