import json
import random
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorstore
from etils import epath
from hypothesis import given
from hypothesis import strategies as st
from orbax.checkpoint._src.path import atomicity_types

from tests.support.chaos import damage
from tests.support.cli import write
from tests.support.corpus import make_recipe
from tests.support.damage import damaged
from trainer.checkpoints.checkpoint import VERSION, Checkpoints, DataPosition, SavedRun
from trainer.checkpoints.integrity import digest, inspect_state
from trainer.checkpoints.retention import expired
from trainer.spec.errors import FinalError
from trainer.spec.storage import checkpoint_files


def state_at(step):
    values = jnp.asarray(np.random.default_rng(step).normal(size=(64, 64)), "float32")
    return {"weights": {"matrix": values}, "optimizer": {"count": jnp.int32(step)}}


def save(checkpoints, step, **sections):
    data = DataPosition({}, None, {"0": {"row": step}})
    checkpoints.save(
        SavedRun(step, make_recipe(**sections), data, inspect_state(state_at(step)).checksums),
        state_at(step),
        [],
    )
    assert checkpoints.finished_save(wait=True) == step


def restored_step(checkpoints):
    abstract = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), state_at(0)
    )
    while not (state := checkpoints.restore_state(saved := checkpoints.latest(), abstract)):
        pass
    np.testing.assert_array_equal(state["weights"]["matrix"], state_at(saved.step)["weights"]["matrix"])
    return saved.step


def contents(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in sorted(folder.rglob("*"))
        if path.is_file()
    }


def test_orbax_writes_the_files_that_podctl_assumes(tmp_path):
    save(Checkpoints(epath.Path(tmp_path), keep=1), 7)
    files = contents(tmp_path / "7")

    assert [name for name in files if not checkpoint_files.is_checkpoint_file(name)] == []
    assert not any(map(checkpoint_files.is_checkpoint_file, ("notes.txt", "weights/notes.txt", "mine/d/0")))
    assert checkpoint_files.completion_marker(str(tmp_path)) in files
    assert json.loads(files[checkpoint_files.RECIPE_FILE])["version"] == VERSION
    stored = tensorstore.open(checkpoint_files.weight_store(f"{tmp_path}/7", ["matrix"])).result()
    np.testing.assert_array_equal(stored, state_at(7)["weights"]["matrix"])
    # A save to a bucket and an unfinished one leave these names.
    assert checkpoint_files.COMMIT_MARK == atomicity_types.COMMIT_SUCCESS_FILE
    assert checkpoint_files.STEP_FOLDER.fullmatch(f"7{atomicity_types.TMP_DIR_SUFFIX}")


def edit_position(path):
    data = json.loads((path / "data/metadata").read_text())
    (path / "data/metadata").write_text(json.dumps({**data, "lanes": {}}))


DAMAGES = {
    "a flipped bit": damage,
    "a lost item": lambda path: shutil.rmtree(path / "optimizer"),
    "emptied arrays": lambda path: [file.write_bytes(b"") for file in path.glob("weights/ocdbt.*/d/*")],
    "a cut recipe": lambda path: (path / "recipe/metadata").write_text('{"vers'),
    "an edited position": edit_position,
    "half written": lambda path: path.rename(f"{path}.orbax-checkpoint-tmp"),
}


@pytest.mark.parametrize("kind", DAMAGES)
def test_a_damaged_checkpoint_gives_way_to_the_one_before_and_is_replaced_later(tmp_path, kind):
    first, warnings = Checkpoints(epath.Path(tmp_path), keep=2), []
    save(first, 1)
    save(first, 2)
    DAMAGES[kind](tmp_path / "2")

    second = Checkpoints(epath.Path(tmp_path), keep=1, warn=warnings.append)

    assert restored_step(second) == 1
    assert [f"{tmp_path}/2" in warning and "passed over" in warning for warning in warnings] == [True]
    before = contents(tmp_path / "2")
    second.set_damaged_aside()
    save(second, 2)
    assert restored_step(Checkpoints(epath.Path(tmp_path), keep=1)) == 2
    assert {path.name for path in tmp_path.iterdir()} - {"2.damaged"} == {"2", "record"}
    assert contents(tmp_path / "2.damaged") == before


def test_no_flipped_bit_in_any_file_gives_other_weights(tmp_path):
    first, rng = Checkpoints(epath.Path(tmp_path), keep=2), random.Random(0)
    save(first, 1)
    save(first, 2)
    whole, steps = contents(tmp_path / "2"), []
    largest = max(whole, key=lambda name: len(whole[name]))
    for name in [*filter(whole.get, whole), *[largest] * 10]:
        content = bytearray(whole[name])
        content[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
        (tmp_path / "2" / name).write_bytes(content)
        steps.append(restored_step(Checkpoints(epath.Path(tmp_path), keep=2)))  # which checks the values
        (tmp_path / "2" / name).write_bytes(whole[name])
    assert steps[-10:] == [1] * 10

    recipe = tmp_path / "2/recipe/metadata"
    for other in (3, 6, 10, VERSION + 1):
        recipe.write_bytes(
            whole["recipe/metadata"].replace(b'"version": %d' % VERSION, b'"version": %d' % other)
        )
        assert restored_step(Checkpoints(epath.Path(tmp_path), keep=2)) == 1


def test_each_file_of_a_checkpoint_damaged_in_turn_is_done_without_or_the_step_is_named(tmp_path):
    first, rng = Checkpoints(epath.Path(tmp_path), keep=2), random.Random(0)
    save(first, 1)
    save(first, 2)
    for name, whole in contents(tmp_path / "2").items():
        for content in damaged(whole, rng):
            (tmp_path / "2" / name).write_bytes(content)
            warnings = []
            step = restored_step(Checkpoints(epath.Path(tmp_path), keep=2, warn=warnings.append))
            assert step == 2 or f"{tmp_path}/2" in "".join(warnings), (name, content)
        (tmp_path / "2" / name).write_bytes(whole)


@pytest.mark.parametrize("change", [jnp.transpose, jnp.negative, lambda matrix: jnp.roll(matrix, 32, 0)])
def test_a_checksum_tells_values_that_have_moved_and_signs_that_cancel(change):
    state = state_at(1)
    before, state["weights"]["matrix"] = inspect_state(state).checksums, change(state["weights"]["matrix"])
    after = inspect_state(state).checksums
    assert [name for name in before if before[name] != after[name]] == ["weights/matrix"]


def test_a_save_replaces_neither_a_users_folder_nor_a_step_that_another_run_has_finished(tmp_path):
    other = Checkpoints(epath.Path(tmp_path), keep=3)
    write(tmp_path, {"3/notes.txt": "mine"})
    ours = Checkpoints(epath.Path(tmp_path), keep=1)
    save(other, 2)

    for step, obstacle in ((2, "2"), (3, "3/notes.txt")):
        with pytest.raises(FinalError, match=f"{tmp_path}/{obstacle} lies where a checkpoint must go"):
            save(ours, step)

    assert (tmp_path / "3/notes.txt").read_text() == "mine"
    assert restored_step(Checkpoints(epath.Path(tmp_path), keep=1)) == 2


def test_when_all_are_damaged_each_is_named_and_it_is_final(tmp_path):
    first = Checkpoints(epath.Path(tmp_path), keep=2)
    for step in (1, 2):
        save(first, step)
        damage(tmp_path / str(step))
    with pytest.raises(FinalError, match=r"(?s)can be read:.*2: .*1: "):
        restored_step(Checkpoints(epath.Path(tmp_path), keep=2))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_one_value_that_is_not_finite_is_found(value):
    state = state_at(1)
    state["weights"]["matrix"] = state["weights"]["matrix"].at[5, 7].set(np.finfo("f").min)
    assert inspect_state(state).is_finite
    state["weights"]["matrix"] = state["weights"]["matrix"].at[5, 7].set(value)
    assert not inspect_state(state).is_finite


@given(st.sets(st.integers(1, 30), min_size=1), st.integers(1, 4), st.data())
def test_retention_keeps_the_newest_the_milestones_and_all_that_lie_ahead(whole, keep, data):
    newest = data.draw(st.sampled_from(sorted(whole)))

    kept = whole - set(expired(whole, newest, keep, {"10": newest}))

    earlier = sorted(step for step in whole if step <= newest)
    assert kept == {*earlier[-keep:], *(n for n in earlier if n % 10 == 0), *(n for n in whole if n > newest)}


def as_an_earlier_release_saved_it(path):
    stored = json.loads((path / "recipe/metadata").read_text())
    stored = {key: stored[key] for key in stored.keys() - {"digest", "milestones", "losses", "schedule"}}
    (path / "recipe/metadata").write_text(json.dumps(stored | {"digest": digest(stored)}))


@pytest.mark.parametrize("is_earlier_release", [False, True])
def test_a_milestone_stays_whatever_keep_every_becomes(tmp_path, is_earlier_release):
    for keep_every, steps in ((10, (10, 20, 23)), (25, (25, 30, 31)), (None, (50, 51))):
        checkpoints = Checkpoints(epath.Path(tmp_path), keep=1, keep_every=keep_every)
        for step in steps:
            save(checkpoints, step, checkpoint={"keep_every": keep_every})
            if is_earlier_release and keep_every == 10:
                as_an_earlier_release_saved_it(tmp_path / str(step))

    assert Checkpoints(epath.Path(tmp_path), keep=1).steps == [10, 20, 25, 51]
