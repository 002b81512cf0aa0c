"""The user's own tasks for the harness: where their data is found, and which are refused."""

import pytest

from tests.support.checkpoints import save_random_model
from tests.support.cli import write
from tests.support.corpus import ALIAS_BOMB, make_recipe
from tests.support.json_reference import undocumented
from tests.support.peer import opened
from tests.support.tasks import as_lines, stories, task_yaml, write_tasks
from trainer.data.sources.storage import Storage
from trainer.data.tokenization.tokenizer import BYTES
from trainer.evaluation.evaluator import Evaluator
from trainer.spec.errors import UserError
from trainer.spec.recipe.evaluation import Eval

SOUND = task_yaml("own", "choices", "choices.jsonl")


@pytest.fixture
def load(tmp_path, monkeypatch):
    from trainer.evaluation.tasks import Tasks

    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")

    def load(files, tasks="own", storage=None, working_folder=None, **options):
        write(write_tasks(tmp_path / "tasks", is_relative=True), files)
        wanted = Eval(tasks=tasks, include_path=str(tmp_path / "tasks"), **options)
        return Tasks(wanted, BYTES, storage or Storage(), working_folder)

    return load


FETCHING = {"fetch.py": "import evaluate\nevaluate.load('nobody/metric')"}
REFUSED = {
    "marked unsafe_code": SOUND + "unsafe_code: true\nprocess_docs: !function never_imported.run\n",
    "asks for trust_remote_code": SOUND.replace("{data_files", "{trust_remote_code: true, data_files"),
    "metric 'acc_nrom' .did you mean 'acc_norm'": SOUND.replace("acc_norm", "acc_nrom"),
    "metric 'acc' is not the harness's own": SOUND.replace("acc,", "acc, hf_evaluate: true,"),
    "code that would be downloaded": SOUND.replace("dataset_path: json", "dataset_path: ./script.py"),
    "needs code that would be downloaded .FileNotFoundError": SOUND + "process_docs: !function fetch.run\n",
    "there is no lost.jsonl in .*tasks": SOUND.replace("choices.jsonl", "lost.jsonl"),
    r"own.yaml\): UndefinedError: 'stroy'": SOUND.replace("story", "stroy"),
    "Cannot read script.py, the data of the task own": SOUND.replace("choices.jsonl", "script.py"),
    "empty.jsonl, .* it has no records": SOUND.replace("choices.jsonl", "empty.jsonl"),
    "own.yaml: dataset_path is missing": SOUND.replace("dataset_path: json", ""),
    r"own.yaml:\d+: invalid YAML": SOUND + "  - [\n",
    "own.yaml:1: include: there is no file": "include: _base\n" + SOUND,
    "own.yaml:1: include: own.yaml comes twice": "include: own.yaml\n" + SOUND,
    "limit of 20,000 values": ALIAS_BOMB,
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_task_that_is_broken_or_would_run_downloaded_code_is_refused(load, message):
    with pytest.raises(UserError, match=message) as refusal:
        load({"own.yaml": REFUSED[message], "script.py": "raise SystemExit", "empty.jsonl": ""} | FETCHING)
    assert refusal.value.exit_status == 2


def test_a_relative_path_is_the_harnesss_first_and_a_staged_copy_wins(load, tmp_path):
    def documents(**options):
        return len(
            load({"deep/own.yaml": "include: ../_base\n", "_base": SOUND}, **options).by_name["own"].eval_docs
        )

    assert documents() == 6
    write(tmp_path, {"work/choices.jsonl": as_lines(stories(2))})
    assert documents(working_folder=f"{tmp_path}/work") == 2
    staged = write_tasks(tmp_path / "staged" / tmp_path.relative_to("/") / "tasks")
    write(staged, {"own.yaml": SOUND, "choices.jsonl": as_lines(stories(3))})
    assert documents(storage=Storage(f"{tmp_path}/staged")) == 3


@pytest.fixture(scope="module")
def score(tmp_path_factory):
    model = opened(save_random_model(tmp_path_factory.mktemp("model")))
    evaluator, weights = Evaluator(model.model, model.tokenizer, model.cluster), model.load()
    return lambda tasks, length: evaluator.run(weights, lambda: tasks.score(evaluator, length, print))


@pytest.mark.slow
def test_a_task_scores_the_same_each_time_with_the_same_examples(load, score):
    tasks = load({"own.yaml": SOUND}, num_fewshot=2, limit=3)

    def asked():
        return score(tasks, 256), [request.args for request in tasks.by_name["own"].instances]

    first = asked()
    assert asked() == first
    assert not undocumented(first[0], "eval")
    assert (first[0]["n-shot"], first[0]["results"]["own"]["sample_len"]) == ({"own": 2}, 3)


@pytest.mark.slow
def test_an_answer_that_is_none_of_the_choices_is_not_counted_wrong_in_silence(load, score, capsys):
    records = [story | {"right": "2"} for story in stories(3)]
    score(load({"own.yaml": SOUND, "choices.jsonl": as_lines(records)}), 256)
    assert "The harness says 3 times: Label index was not in within range" in capsys.readouterr().out


@pytest.mark.slow
def test_what_the_model_cannot_do_as_asked_is_refused(load, score):
    beams = task_yaml("own", "capitals", "capitals.jsonl").replace("do_sample: false", "num_beams: 4")
    for tasks, length, message in (
        (load({"own.yaml": beams}), 64, "generates with num_beams: 4"),
        (load({}, "capitals"), 10, "no room for a prompt"),
        (load({}, "choices"), 10, "a continuation of .* tokens, and the model takes 10"),
    ):
        with pytest.raises(UserError, match=message):
            score(tasks, length)
    with pytest.raises(UserError, match="a reward model gives no tokens"):
        make_recipe([{"files": "a.jsonl"}], task="reward", eval={"tasks": ["a"]})
