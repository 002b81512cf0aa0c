"""`trainer.api.open_dataset`, in one process. `launch/test_own_code.py` has it on a pod."""

import itertools
import json
import shutil

import grain
import orbax.checkpoint as ocp
import pytest

from tests.support.cli import ROOT, write
from tests.support.corpus import documents, make_pipeline, on_hosts, until_empty
from tests.support.shards import encoded
from trainer import api
from trainer.spec.errors import UserError

pytestmark = pytest.mark.unit

SOURCES = [{"files": "a.jsonl", "keep_probability": 0.7}, {"files": "b.jsonl", "weight": 2}]


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    files = {name: encoded(name, documents(200, seed)) for seed, name in enumerate(["a.jsonl", "b.jsonl"])}
    monkeypatch.chdir(write(tmp_path / "code", files))
    return {"data": {"sources": SOURCES, "sequence_length": 64, "lanes": 4}, "train": {"batch_size": 8}}


def inputs(batches, count=None):
    return [batch["inputs"].tolist() for batch in itertools.islice(batches, count)]


def test_it_gives_the_trainers_batches_and_ends_with_finite_data(recipe):
    dataset = api.open_dataset(recipe, overrides=["data.epochs=1"])
    trainers = until_empty(
        on_hosts(make_pipeline(SOURCES, batch_size=8, sequence_length=64, lanes=4, epochs=1))
    )

    assert isinstance(dataset, grain.IterDataset)
    assert inputs(dataset) == inputs(batch.fields for batch in trainers) == inputs(dataset)
    assert len(inputs(dataset)) > 20


@pytest.mark.parametrize(
    "kinds",
    [
        (api.DatasetSave, api.DatasetRestore),
        (grain.checkpoint.CheckpointSave, grain.checkpoint.CheckpointRestore),
    ],
    ids=["ours", "grain's"],
)
def test_orbax_restores_it_under_grains_transformations_and_in_another_folder(
    recipe, tmp_path, monkeypatch, kinds
):
    def iterator():
        mapped = api.open_dataset(recipe).map(lambda batch: batch | {"inputs": -batch["inputs"]})
        return iter(grain.experimental.ThreadPrefetchIterDataset(mapped, prefetch_buffer_size=3))

    inputs(first := iterator(), 5)
    with ocp.CheckpointManager(tmp_path / "saved") as checkpoints:
        checkpoints.save(5, args=ocp.args.Composite(data=kinds[0](first)))
    later = inputs(first, 60)
    first.close()
    monkeypatch.chdir(shutil.move(tmp_path / "code", tmp_path / "moved"))

    with ocp.CheckpointManager(tmp_path / "saved") as checkpoints:
        checkpoints.restore(5, args=ocp.args.Composite(data=kinds[1](second := iterator())))

    assert inputs(second, 60) == later


def test_a_state_that_would_give_other_batches_is_refused(recipe, tmp_path):
    next(batches := iter(api.open_dataset(recipe)))
    state = json.loads(json.dumps(batches.get_state()))

    for changes, overrides, message in (
        ({}, ["train.seed=1"], r"keys changed: train.seed"),
        ({"lanes": {"0": state["lanes"]["0"]}}, [], "lacks step 1 of some of the data streams"),
        ({"version": 99}, [], "a newer podctl"),
    ):
        with pytest.raises(UserError, match=message):
            iter(api.open_dataset(recipe, overrides=overrides)).set_state(state | changes)
    (tmp_path / "code/a.jsonl").write_text('{"text": "another"}')
    with pytest.raises(UserError, match=r"a\.jsonl was edited"):
        iter(api.open_dataset(recipe)).set_state(state)


def test_a_filter_that_keeps_nothing_is_refused(recipe):
    with pytest.raises(UserError, match=r"data\.sources\.1"):
        next(iter(api.open_dataset(recipe, overrides=["data.sources.1.where=text == 'none'"])))


def test_version_1_of_its_state_goes_on_with_one_host_where_two_saved_it(monkeypatch):
    monkeypatch.chdir(sample := ROOT / "tests/formats/input-state-1")
    batches = iter(api.open_dataset("input.yml"))

    ocp.Checkpointer(ocp.CompositeCheckpointHandler()).restore(
        sample / "saved", args=ocp.args.Composite(data=api.DatasetRestore(batches))
    )

    assert inputs(batches, 3) == json.loads((sample / "next.json").read_text())
