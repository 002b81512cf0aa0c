import os

import jax
import numpy as np
import pytest
from etils import epath

from tests.support.corpus import make_recipe
from tests.support.meshes import mesh_of
from trainer.runtime.cluster import Cluster, Membership
from trainer.runtime.compile_cache import CompileCache
from trainer.spec.errors import RequestError
from trainer.training.step import StepFunctions


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.delenv("PODCTL_COMPILE_CACHE")
    said = []

    def times(factor, description=None):
        """The answer, whether it came from the cache, and any complaints."""
        cache = CompileCache(epath.Path(tmp_path), mesh_of(), Cluster(Membership()), said.append)
        given = {"x": np.float32(2)}
        answer = cache(lambda: jax.jit(lambda tree: {"y": factor * tree["x"]}).lower(given), description)(
            given
        )
        cache.finish()
        return float(answer["y"]), bool(cache.hits), *said

    return times


def test_only_the_same_program_under_the_same_flags_is_reused(run, monkeypatch):
    assert [run(3), run(3), run(4)] == [(6, False), (6, True), (8, False)]
    monkeypatch.setenv("LIBTPU_INIT_ARGS", "--another")
    assert [run(3), run(3)] == [(6, False), (6, True)]
    monkeypatch.setenv("PODCTL_COMPILE_CACHE", "off")
    assert run(3) == (6, False)


@pytest.mark.parametrize("spoil", [lambda old: old[:-9], lambda old: old[:99] + bytes(8) + old[107:]])
def test_a_damaged_program_is_compiled_again_and_replaced(run, tmp_path, spoil):
    run(3)
    (entry,) = tmp_path.glob(".compiled/*")
    entry.write_bytes(spoil(entry.read_bytes()))
    assert [run(3), run(3)] == [(6, False), (6, True)]


def test_a_program_that_loads_but_is_wrong_is_replaced_when_the_runner_asks(run, tmp_path, monkeypatch):
    run(4)
    (wrong,) = tmp_path.glob(".compiled/*")
    run(3)
    (entry,) = set(tmp_path.glob(".compiled/*")) - {wrong}
    entry.write_bytes(wrong.read_bytes())
    assert run(3, "thrice") == (8, True)

    monkeypatch.setenv("PODCTL_COMPILE_ANEW", "1")
    answer, is_hit, notice = run(3, "thrice")
    monkeypatch.setenv("PODCTL_COMPILE_ANEW", "")

    assert (answer, is_hit, notice.startswith("compiling anew")) == (6, False, True)
    assert run(None, "thrice")[:2] == (6, True)


def test_a_folder_that_cannot_be_written_costs_only_a_line(run, tmp_path):
    (tmp_path / ".compiled").touch()
    answer, is_hit, complaint = run(3)
    assert (answer, is_hit) == (6, False)
    assert complaint.startswith(f"cannot keep a compiled program in {tmp_path}/.compiled")


def test_a_described_program_is_not_traced_again_while_it_is_there(run, tmp_path):
    run(3)
    (program,) = tmp_path.glob(".compiled/*")
    assert [run(3, "thrice"), run(None, "thrice"), run(4, "other")] == [(6, True), (6, True), (8, False)]
    program.unlink()
    assert [run(3, "thrice"), run(None, "thrice")] == [(6, False), (6, True)]


def test_a_step_is_described_by_all_that_it_is_made_from_and_own_code_by_nothing(tmp_path):
    def described(vocab_size=300, **sections):
        functions = StepFunctions(make_recipe(**sections), vocab_size, mesh_of(), lambda _, given: given)
        return [functions.compile_train_step(), functions.compile_evaluation()]

    others = [described(), described(400), described(optimizer={"weight_decay": 0.5})]
    assert len({description for pair in others for description in pair}) == 6
    assert described(train={"steps": 7}, optimizer={"learning_rate": 1}, data={"epochs": 2}) == others[0]
    (tmp_path / "own.py").write_text("import optax\ndef make(settings):\n    return optax.identity()")
    assert described(optimizer={"factory": f"{tmp_path}/own.py:make"}) == [None, None]


@pytest.mark.parametrize("name", [".compiled", "shared"])
def test_past_its_limit_the_oldest_go_but_never_one_in_use_or_a_file_of_the_users(
    run, tmp_path, monkeypatch, name
):
    folder = tmp_path / name
    monkeypatch.setenv("PODCTL_COMPILE_CACHE", str(folder))
    folder.mkdir()
    names = ["notes.txt", "a" * 64, f"podctl-{'c' * 64}", f"podctl-{'b' * 64}"]
    for age, each in enumerate(names):
        (folder / each).write_bytes(bytes(2**20))
        os.utime(folder / each, (age, age))

    monkeypatch.setenv("PODCTL_COMPILE_CACHE_GIB", str(1.5 / 1024))
    run(3)
    assert [(folder / each).exists() for each in names] == [True, True, False, True]

    monkeypatch.setenv("PODCTL_COMPILE_CACHE_GIB", "0")
    assert [run(4, "four"), run(None, "four"), run(3)] == [(8, False), (8, True), (6, False)]
    assert len(list(folder.iterdir())) == 3


@pytest.mark.parametrize("limit", ["4GB", "-1", "nan"])
def test_a_limit_that_is_no_size_is_refused(run, monkeypatch, limit):
    monkeypatch.setenv("PODCTL_COMPILE_CACHE_GIB", limit)
    with pytest.raises(RequestError, match="PODCTL_COMPILE_CACHE_GIB should be a number of GiB"):
        run(3)
