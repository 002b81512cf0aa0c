"""Weights that are not trained: their type on the devices, and the one copy of them in a run's folder."""

import json
import math
import random
import re
import shutil
from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from etils import epath
from flax.traverse_util import flatten_dict

from tests.support.chaos import damage, saved_weights
from tests.support.checkpoints import save_random_model
from tests.support.cli import write
from tests.support.corpus import make_recipe, write_small_recipe
from tests.support.damage import damaged
from tests.support.meshes import mesh_of
from tests.support.peer import opened, own_outputs, recipe_from
from tests.support.steps import uneven_rows
from tests.support.training import train_here
from trainer.checkpoints.checkpoint import Checkpoints, DataPosition, SavedRun
from trainer.checkpoints.integrity import array_types, inspect_state, split_state
from trainer.data.sources.storage import IN_PLACE
from trainer.models.abstract_model import AbstractModel
from trainer.models.decoder import PLAIN, Variant
from trainer.runtime.cluster import Cluster, Membership
from trainer.spec.errors import FinalError, UserError
from trainer.spec.storage.checkpoint_files import is_checkpoint_file
from trainer.spec.storage.store import open_store
from trainer.training.placement import place_votes
from trainer.training.step import StepFunctions, Votes
from trainer.uploader import rescue
from trainer.weights.export import export
from trainer.weights.loading import load_weights
from trainer.weights.published import Rounding

EVERY_PART = {"layers": 1, "experts": 4, "shared_experts": 1, "qkv_bias": True, "qk_norm": True}
EVERY_PART |= {"scale_embeddings": True, "dim": 24}


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def rounded(values):
    return np.asarray(values).astype(jnp.bfloat16).astype(np.float32)


@pytest.mark.slow
def test_a_frozen_model_gives_the_very_logits_of_the_one_that_is_trained():
    settings, rng = make_recipe(model=EVERY_PART).model, np.random.default_rng(0)
    model = AbstractModel(settings, 259, Variant(has_head=True), "bfloat16", mesh_of())
    frozen, ids = model.as_frozen(), rng.integers(259, size=(2, 16))
    weights = jax.tree.map(lambda leaf: rng.standard_normal(leaf.shape, np.float32) / 4, model.abstract)
    narrowed = jax.tree.map(lambda weight, leaf: weight.astype(leaf.dtype), weights, frozen.abstract)

    np.testing.assert_array_equal(own_outputs(frozen, narrowed, ids), own_outputs(model, weights, ids))
    wide = {path[-1] for path, weight in flatten_dict(narrowed).items() if weight.dtype == np.float32}
    assert wide == {"scale", "router", "head", "query_bias", "key_bias", "value_bias"}


@pytest.mark.slow
def test_a_step_leaves_the_frozen_weights_in_their_buffers():
    recipe = make_recipe(lora={"rank": 2}, data={"sequence_length": 16}, train={"batch_size": 16})
    program = StepFunctions(recipe, 259, mesh_of())
    step, state = program.compile_train_step(), program.create_state()
    batch = jax.device_put(uneven_rows(), program.batch_sharding)

    def buffers(state):
        arrays = jax.tree.leaves(split_state(state, program.layout.frozen_names)[0])
        return [shard.data.unsafe_buffer_pointer() for array in arrays for shard in array.addressable_shards]

    before = buffers(state)
    state, _ = step(state, batch, np.float32(1e-3), place_votes(Votes(False, True), program.votes_sharding))

    assert buffers(state) == before != []
    program_text = step.as_text().partition("\nENTRY")[2]
    arguments = re.findall(r"(%\S+) = \S+ parameter\(", program_text)
    results = re.findall(r"%[\w.-]+", re.search(r"ROOT .* tuple\((.*?)\)", program_text)[1])
    assert len(set(arguments) & set(results)) == len(program.layout.frozen_names)  # None is even copied.


def state_of(seed, name="base"):
    rng = np.random.default_rng(seed)
    base, reference = (jnp.asarray(rng.normal(size=(64, 64)), jnp.bfloat16) for _ in range(2))
    return {"weights": {name: base, "adapter": jnp.ones(4)}, "reference": {"base": reference}}


def save(folder, state, steps=(1, 2)):
    checkpoints = Checkpoints(epath.Path(folder), keep=2)
    trained, frozen = split_state(state, {"weights/adapter"})
    checkpoints.save_frozen(frozen)
    for step in steps:
        saved = SavedRun(step, make_recipe(), DataPosition({}, None, {}), frozen=array_types(frozen))
        checkpoints.save(replace(saved, checksums=inspect_state(state).checksums), trained, [])
        checkpoints.finished_save(wait=True)
    return folder


def restored(folder):
    checkpoints = Checkpoints(epath.Path(folder), keep=2, warn=lambda _: None)
    abstract = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), state_of(0)
    )
    while not (state := checkpoints.restore_state(checkpoints.latest(), abstract)):
        pass
    return jax.device_get(state)


def replace_frozen(folder, state):
    shutil.rmtree(folder / "frozen")
    (save(folder.with_name("other"), state, ()) / "frozen").rename(folder / "frozen")


@pytest.mark.parametrize(
    ("harm", "reason"),
    [
        (lambda run: damage(run / "frozen"), ""),
        (lambda run: shutil.rmtree(run / "frozen"), "they are missing or half written"),
        (lambda run: shutil.rmtree(run / "frozen/reference"), ""),
        (lambda run: replace_frozen(run, state_of(1)), "reference/base does not match its checksum"),
        (lambda run: replace_frozen(run, state_of(0, "other")), "weights/base is missing"),
    ],
    ids=["a flipped bit", "gone", "an item gone", "other values", "another model"],
)
def test_no_step_is_restored_without_its_very_frozen_weights(tmp_path, harm, reason):
    harm(run := save(tmp_path / "run", state_of(0)))

    with pytest.raises(FinalError, match=f"2: its frozen weights in {run}/frozen: {reason}") as refusal:
        restored(run)

    assert "Copy it from the original run, from a branch, or from a new run" in refusal.value.hint
    shutil.rmtree(run / "frozen", ignore_errors=True)
    shutil.copytree(save(tmp_path / "again", state_of(0), ()) / "frozen", run / "frozen")
    np.testing.assert_equal(restored(run), jax.device_get(state_of(0)))


@pytest.mark.slow
@pytest.mark.long
def test_each_frozen_file_damaged_in_turn_is_done_without_or_named(tmp_path):
    rng, refusals = random.Random(0), []
    for path in files_in(save(tmp_path, state_of(0), [1]) / "frozen"):
        whole = path.read_bytes()
        for content in damaged(whole, rng):
            path.write_bytes(content)
            try:
                np.testing.assert_equal(restored(tmp_path), jax.device_get(state_of(0)))
            except FinalError as error:
                refusals.append(error.message)
        path.write_bytes(whole)
    assert refusals
    assert all(f"its frozen weights in {tmp_path}/frozen" in message for message in refusals)


def test_what_an_earlier_start_left_is_replaced_and_a_users_file_is_not(tmp_path):
    shutil.copytree(save(tmp_path, state_of(1), ()) / "frozen", tmp_path / "frozen.orbax-checkpoint-tmp")

    np.testing.assert_equal(restored(save(tmp_path, state_of(0))), jax.device_get(state_of(0)))

    assert {path.name for path in tmp_path.iterdir()} == {"1", "2", "frozen", "record"}
    assert all(
        is_checkpoint_file(str(path.relative_to(tmp_path / "frozen")))
        for path in files_in(tmp_path / "frozen")
    )
    mine = write(tmp_path / "new", {"frozen/peas.txt": "mine"})
    with pytest.raises(FinalError, match=r"frozen/peas\.txt lies where a checkpoint must go"):
        save(mine, state_of(0))
    assert files_in(mine) == [mine / "frozen/peas.txt"]


def test_a_rescue_completes_the_frozen_weights_before_any_step(tmp_path, monkeypatch):
    run, uploaded, store = save(tmp_path / "run", state_of(0)), [], type(open_store(str(tmp_path)))
    upload = store.upload
    monkeypatch.setattr(store, "upload", lambda *given: (upload(*given), uploaded.append(given[1])))
    files = {str(path.relative_to(run)): str(path) for path in files_in(run)}

    place = rescue.save(
        str(tmp_path / "kept"), {"name": "run", "id": "a", "places": [], "attempts": [], "files": files}
    )

    assert uploaded[-3:] == [f"{folder}/commit_success.txt" for folder in ("frozen", 1, 2)]
    np.testing.assert_equal(restored(place), jax.device_get(state_of(0)))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["run", "lora run", "float16", "bfloat16"])
@pytest.mark.long_except("bfloat16")
def test_loading_rounds_each_matrix_once_and_tells_whether_that_changed_any(tmp_path, kind):
    lora = {"lora": {"rank": 2}} if kind == "lora run" else {}
    origin = save_random_model(
        tmp_path / "run", model={"layers": 1, "experts": 4, "shared_experts": 1}, **lora
    )
    if "run" not in kind:
        export(opened(origin), str(origin := tmp_path / "published"), kind, 1 << 30)
    model = AbstractModel(recipe_from(origin).model, 259, PLAIN, "bfloat16", mesh_of(fsdp=2, tensor=2))
    frozen, rounding = model.as_frozen(), Rounding()

    weights = load_weights(frozen, IN_PLACE, Cluster(Membership()), rounding=rounding)

    assert rounding.has_happened == (kind != "bfloat16")
    exact = flatten_dict(load_weights(model, IN_PLACE, Cluster(Membership())))
    for path, leaf in flatten_dict(frozen.abstract).items():
        weight = flatten_dict(weights)[path]
        assert (weight.dtype, weight.sharding) == (leaf.dtype, leaf.sharding)
        np.testing.assert_array_equal(weight, np.asarray(exact[path]).astype(leaf.dtype))


RECIPE = """
model: {from: source, remat: none}
data: {sequence_length: 32, lanes: 2, shuffle_window: 8, sources: [{files: corpus.jsonl}]}
train: {steps: 4, batch_size: 4, precision: bfloat16}
optimizer: {learning_rate: 1e-2, warmup_steps: 1}
checkpoint: {every: 2}
lora: {rank: 2}
"""


def notes_of(training):
    return " ".join(note for event in training.events if event["event"] == "notes" for note in event["notes"])


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in files_in(folder)}


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    """A LoRA run in bfloat16. It started from a run in float32, whose weights are then removed."""
    folder = write_small_recipe(tmp_path_factory.mktemp("frozen")).parent
    source = save_random_model(folder / "source", spread=0.05, model={"layers": 1})
    base, at_start = flatten_dict(jax.device_get(opened(source).load())), {}

    def on_event(training, event):
        if event.get("phase") == "training" and not at_start:
            at_start["frozen"] = stamps(folder / "lora/frozen")

    recipe = write(folder, {"lora.yml": RECIPE}) / "lora.yml"
    training = train_here(recipe, "lora", devices=2, on_event=on_event)
    shutil.rmtree(source / "1/weights")
    assert (training.error, training.steps) == (None, [2, 4])
    return SimpleNamespace(
        recipe=recipe, folder=folder / "lora", training=training, base=base, at_start=at_start["frozen"]
    )


@pytest.mark.slow
def test_the_base_is_saved_once_before_the_first_step_and_a_step_has_only_the_adapters(first_run):
    folder = first_run.folder
    assert stamps(folder / "frozen") == first_run.at_start != {}
    matrices = sum(array.size for array in first_run.base.values() if array.size > 32)
    assert sum(map(len, saved_weights(folder / "frozen"))) == 2 * matrices + 4 * 3 * 32
    inputs_and_outputs = 2 * (32 + 32) + 2 * (32 + 16) + 3 * (32 + 64)
    assert sum(map(len, saved_weights(folder / "4"))) == 4 * 2 * inputs_and_outputs
    assert "rounded to bfloat16" in notes_of(first_run.training)


@pytest.mark.slow
def test_an_export_and_model_from_give_the_rounded_base_plus_the_adapters(first_run, tmp_path):
    run = opened(first_run.folder / "4")
    export(run, str(tmp_path / "out"), "float32", 1 << 30)
    weights, exported = (flatten_dict(model.load()) for model in (run, opened(tmp_path / "out")))

    for path, before in first_run.base.items():
        change = np.asarray(weights[path]) - (before if path[-1] == "scale" else rounded(before))
        rank = np.linalg.matrix_rank(change[0], 1e-6) if change.ndim == 3 else change.any()
        assert rank == (2 if change.ndim == 3 else 0), path
        real = tuple(slice(259) for _ in before.shape)  # An export has no rows for padding.
        np.testing.assert_allclose(
            np.asarray(exported[path])[real], np.asarray(weights[path])[real], atol=1e-7
        )


@pytest.mark.slow
def test_a_step_that_was_copied_alone_says_what_it_lacks(first_run, tmp_path):
    alone = opened(shutil.copytree(first_run.folder / "4", tmp_path / "4"))
    for read in (alone.load, lambda: export(alone, str(tmp_path / "out"), None, 1 << 30)):
        with pytest.raises(UserError, match=f"its frozen weights in {tmp_path}/frozen") as refusal:
            read()
        assert "need the folder `frozen` beside them" in refusal.value.hint


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize(("precision", "devices"), [("bfloat16", 2), ("float32", 4)])
def test_a_copy_resumes_on_any_mesh_and_in_any_precision_and_leaves_the_base_alone(
    first_run, precision, devices
):
    copy = shutil.copytree(first_run.folder, first_run.folder.with_name(f"{precision}-{devices}"))
    shutil.rmtree(copy / "4")
    before, unbroken = stamps(copy / "frozen"), first_run.training.of("step", "loss")

    resumed = train_here(first_run.recipe, copy.name, f"train.precision={precision}", devices=devices)

    expected = {step: pytest.approx(unbroken[step], abs=0 if devices == 2 else 0.01) for step in (3, 4)}
    assert (resumed.of("step", "loss"), stamps(copy / "frozen")) == (expected, before)
    assert opened(copy / "4").load()


@pytest.mark.slow
@pytest.mark.long
def test_a_branch_outlives_its_parent_and_saves_again_what_was_deleted_under_it(first_run):
    parent = shutil.copytree(first_run.folder, first_run.folder.with_name("parent"))
    branch = parent.with_name("branch")

    def delete_frozen(training, event):
        if (event["event"], event.get("step")) == ("step", 4):
            shutil.rmtree(branch / "frozen")

    settings = [f"checkpoint.branch_from={parent}/2"]
    training = train_here(first_run.recipe, "branch", *settings, devices=2, on_event=delete_frozen)
    shutil.rmtree(parent)

    assert any("are gone, and are saved again" in event.get("message", "") for event in training.events)
    for folder in ("frozen", "4"):
        assert saved_weights(branch / folder) == saved_weights(first_run.folder / folder)
    assert train_here(first_run.recipe, "branch", *settings, "train.steps=5", devices=2).steps == [4, 5]


@pytest.mark.slow
@pytest.mark.long
def test_the_first_loss_of_dpo_in_bfloat16_is_ln_2(tmp_path):
    save_random_model(tmp_path / "source", model=EVERY_PART | {"balance_loss": 0})
    pairs = ({"prompt": f"Q{number}", "chosen": "yes", "rejected": "no"} for number in range(16))
    write(tmp_path, {"dpo.yml": RECIPE, "corpus.jsonl": "\n".join(map(json.dumps, pairs))})

    training = train_here(tmp_path / "dpo.yml", "dpo", "task=dpo", "lora=null", "train.steps=1", devices=2)

    assert training.of("step", "loss") == {1: pytest.approx(math.log(2), abs=1e-7)}
    assert [path.parent.name for path in (tmp_path / "dpo").glob("*/reference")] == ["frozen"]
    assert "rounded" not in notes_of(training)
