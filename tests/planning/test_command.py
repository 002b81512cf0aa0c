import json
import shlex

import psutil
import pytest
import sentencepiece

from podctl.deploy.vocabulary import known_vocabulary
from tests.support.cli import ROOT, wait_for, write
from tests.support.corpus import documents, make_recipe
from tests.support.tpu import tpu_python
from trainer.data.sources.storage import Storage
from trainer.data.tokenization.tokenizer import load_tokenizer

# Thin, so that it compiles quickly. Deep, so that its activations fill a v3.
DEEP = """\
accelerator: v3-8
model: {dim: 128, layers: 4000, heads: 1, ffn_dim: 128, remat: full}
data: {sequence_length: 128, sources: [{files: absent.jsonl}]}
train: {batch_size: 2048, accumulation: 1}
"""
# The learning rate is no part of the compiled step. A compile would not end within the second.
UNCOMPILED = ("--set", "optimizer.learning_rate=1", "--timeout", "1")


@pytest.fixture
def compiling(podctl):
    """podctl as installed with its `tpu` extra."""
    podctl.command = [tpu_python(), "-m", "podctl"]
    write(podctl.folder, {"deep.yml": DEEP})
    return podctl


def refused(podctl, *arguments):
    result = podctl.attempt("plan", *arguments, "--json")
    assert result.code == 1, str(result)
    return json.loads(result.stdout)


@pytest.mark.tpu_compiler
def test_what_does_not_fit_gets_a_checked_change_and_both_answers_are_kept(compiling):
    plan = refused(compiling, "deep.yml")

    (proposal,) = plan["proposals"]
    assert (plan["fits"], plan["method"], plan["devices"], plan["hosts"]) == (False, "compiler", 8, 1)
    assert plan["hbm_bytes_per_device"] == sum(plan["hbm_bytes"].values()) > plan["hbm_limit_bytes"]
    assert (proposal["fits"], proposal["method"], proposal["mesh"]) == (True, "compiler", plan["mesh"])
    for options, compiled in (([], plan), (proposal["changes"], proposal)):
        quick = compiling.attempt("plan", "deep.yml", "--quick", "--json", *options)
        estimate = json.loads(quick.stdout)
        assert estimate["hbm_bytes_per_device"] == pytest.approx(compiled["hbm_bytes_per_device"], 0.15)

    again = compiling.json("plan", "deep.yml", *proposal["changes"], "--json", *UNCOMPILED)
    assert again == proposal | {"cached": True, "changes": []}
    shown = compiling.attempt("plan", "deep.yml", *UNCOMPILED).stdout
    assert shown.startswith("Does not fit")
    assert f"(checked with the compiler):\n  {shlex.join(proposal['changes'])}\n" in shown
    assert "ran out of time: it passed 1 s" in compiling.fails(
        1, "plan", "deep.yml", "--no-cache", *UNCOMPILED
    )


@pytest.mark.tpu_compiler
def test_a_compile_that_takes_too_much_memory_or_is_killed_says_so(compiling):
    said = compiling.fails(1, "plan", "deep.yml", "--max-memory", "0.1")
    assert "ran out of host memory: it passed 0.1 GiB" in said

    plan = compiling.spawn("plan", "deep.yml", TPU_SKIP_MDS_QUERY="0")
    (child,) = wait_for(
        lambda: [one for one in psutil.Process(plan.pid).children() if "trainer.operations" in one.cmdline()]
    )
    variables = child.environ()
    child.kill()

    assert "The compile was killed by SIGKILL. Most likely it ran out of host memory" in plan.communicate()[1]
    assert (plan.returncode, variables["TPU_SKIP_MDS_QUERY"]) == (1, "1")


@pytest.mark.slow
def test_without_the_compiler_the_real_step_is_partitioned_and_the_answer_is_kept(here, index):
    command = ("plan", "moe", "--accelerator", "v6e-64", "--slices", "2")
    requests = len(index.requests)

    plan, estimate = here.json(*command, "--no-compiler", "--json"), here.json(*command, "--quick", "--json")

    assert (plan["method"], plan["estimated"], plan["cached"]) == (
        "partitioned",
        ["hbm_bytes_per_device"],
        False,
    )
    assert len(index.requests) == requests
    assert plan["automatic"] == ["mesh", "model.remat", "train.accumulation"]
    assert {"attention_forward", "grouped_matmul"} < set(plan["pallas_calls"])
    for field in ("collective_bytes_per_step", "hbm_bytes", "busiest_link_bytes", "step_seconds_lower_bound"):
        assert plan[field] == pytest.approx(estimate[field], rel=0.05, abs=0 if "seconds" in field else 2**24)
    assert sum(plan["collective_bytes_by_axes"].values()) == sum(plan["collective_bytes_per_step"].values())
    assert (
        plan["collective_bytes_per_step"]["between-slices"] <= plan["collective_bytes_by_axes"]["data"] * 1.01
    )
    assert here.json(*command, "--no-compiler", "--json", *UNCOMPILED) == plan | {"cached": True}
    shown = here(*command, "--no-compiler")
    assert "Memory is an estimate, and traffic is from the partitioned step" in shown
    assert f"remat {plan['remat']} (auto)" in shown
    assert f"{plan['busiest_link_bytes'] / 2**30:.2f} GiB a step on the busiest one" in shown


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("question", ["--fit", "--largest"])
def test_a_search_without_the_compiler_ends_in_a_partitioned_plan_that_can_be_pasted(here, question):
    layer = f"model.layer={ROOT}/recipes/examples/layer.py:Layer"
    command = ("plan", "llama", "--accelerator", "v5e-64", "--no-compiler", "--json", "--set", layer)
    command += ("--set", "model.remat=full")

    found = here.json(*command, question)

    assert (found["fits"], found["method"]) == (True, "partitioned")
    again = here.json(*command, *found["changes"])
    assert again == found | {"changes": [], "largest": None, "cached": True}


def test_without_the_compiler_nothing_is_installed_and_what_is_missing_is_named(here, index, monkeypatch):
    monkeypatch.setattr("podctl.deploy.operations._has_locked_libraries", lambda *_: False)
    here.variables["PODCTL_HOME"] = str(here.folder / "new")
    requests = len(index.requests)

    result = here.attempt("plan", "llama", "--no-compiler", "--json")

    assert (result.code, json.loads(result.stdout)["method"], len(index.requests)) == (
        0,
        "estimate",
        requests,
    )
    assert "JAX and the trainer's other libraries are not on this machine" in result.stderr


@pytest.mark.slow
def test_a_laptop_without_the_compiler_partitions_the_step(here, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "arm64")

    result = here.attempt("plan", "chat", "--json", "--accelerator", "v5e-1", "--set", "train.batch_size=4")

    plan = json.loads(result.stdout)
    assert "JAX alone partitions the step: it runs only on x86-64 Linux" in result.stderr
    assert (plan["method"], plan["collective_bytes_per_step"], plan["busiest_link_bytes"]) == (
        "partitioned",
        {},
        0,
    )


@pytest.mark.parametrize(
    "model",
    [
        {"type": "WordLevel", "unk_token": "w0", "vocab": {f"w{n}": n for n in range(699)}},
        {"type": "Unigram", "unk_id": 0, "vocab": [[f"w{n}", -1.0] for n in range(699)]},
    ],
    ids=["map", "list"],
)
def test_an_estimate_counts_the_vocabulary_of_a_local_tokenizer(in_process, tmp_path, model):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [{"id": 699, "content": "</s>", "special": True, **flags}]
    write(
        tmp_path,
        {"own/tokenizer.json": json.dumps({"version": "1.0", "added_tokens": added, "model": model})},
    )
    size = load_tokenizer(str(tmp_path / "own"), Storage()).vocab_size

    found, expected = (
        json.loads(in_process("plan", "llama", "--quick", "--json", "--set", setting)[1])
        for setting in ("tokenizer=own/tokenizer.json", "model.vocab_size=700")
    )

    assert (found["vocab_size"], size, found["parameters"]) == (700, 700, expected["parameters"])


def test_an_estimate_loads_any_other_tokenizer_and_never_assumes_its_size(in_process, refusal, tmp_path):
    with (tmp_path / "own.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(documents(200)), model_writer=file, vocab_size=50, minloglevel=2
        )
    command = ("plan", "llama", "--quick", "--json", "--set")

    assert json.loads(in_process(*command, "tokenizer=own.model")[1])["vocab_size"] == 50
    assert "--set model.vocab_size=N" in refusal(*command, "tokenizer=absent.json")


def test_an_estimate_says_that_it_is_one_and_its_advice_can_be_pasted(here):
    large = ("llama", "--quick", "--set", "model.preset=llama-13b", "--accelerator", "v3-8")
    shown = here("plan", "palm", "--quick")
    assert "an estimate, not a compile" in shown
    assert "lower bound from the roofline" in shown

    proposal = refused(here, *large)["proposals"][-1]

    assert proposal["changes"][:2] == ["--accelerator", "v3-32"]
    assert here.json("plan", *large, *proposal["changes"], "--json") == proposal | {"changes": []}


def test_fit_replaces_a_mesh_that_does_not_suit_the_pod(here):
    command = ("plan", "moe", "--quick", "--json", "--set", "mesh={expert: 3, tensor: 2}", "--slices", "2")

    found = here.json(*command, "--fit")

    assert (found["fits"], found["devices"], found["hosts"], found["mesh"]["data"] % 2) == (True, 256, 32, 0)
    assert here.json(*command, *found["changes"]) == found | {"changes": []}


def test_the_largest_model_by_memory_and_by_compute(here):
    command = ("plan", "llama", "--quick", "--json")

    found = here.json(*command, "--largest", "--tokens", "300B", "--days", "30", "--mfu", "0.5")

    largest, affordable = found["largest"], found["largest"]["by_compute"]
    assert here.json(*command, *found["changes"])["parameters"] == largest["parameters_by_memory"]
    # AdamW needs 16 bytes for each parameter and its gradient, and each token takes 6 FLOPs of each.
    assert 0.5 < 16 * largest["parameters_by_memory"] / (128 * found["hbm_limit_bytes"]) < 1
    assert 0.9 < 6 * affordable["parameters"] * 300e9 / (64 * 123e12 * 0.5 * 30 * 86_400) < 1.02
    assert (largest["limited_by"], largest["parameters"]) == ("compute", affordable["parameters"])


def test_a_time_limit_leads_with_the_model_that_it_allows(in_process):
    arguments = ("plan", "llama", "--quick", "--largest", "--tokens", "300B", "--days", 30)
    largest = json.loads(in_process(*arguments, "--json")[1])["largest"]

    shown = in_process(*arguments)[1]

    assert shown.startswith("In 30 days, at an assumed MFU of 40%, this pod can train")
    assert shown.index("Largest by compute") < shown.index("Largest by memory")
    assert 27 < largest["by_compute"]["plan"]["run_seconds"] / 86_400 <= 30


def test_the_whole_runs_time_and_the_checkpoints_size(in_process):
    plan = json.loads(in_process("plan", "llama", "--quick", "--json", "--mfu", 0.5)[1])

    # 6 FLOPs for each parameter and token, and attention adds a little. AdamW keeps two moments.
    least = 6 * plan["parameters"] * plan["tokens_per_step"] * plan["steps"] / (64 * 123e12 * 0.5)
    assert 1 < plan["run_seconds"] / least < 1.2
    assert plan["checkpoint_bytes"] == 3 * 4 * plan["parameters"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("llama --accelerator v9-8", "'v9-8' is not a TPU accelerator"),
        ("llama --accelerator v4-24", "no usual topology"),
        ("llama --quick --no-compiler", "Pass one of them"),
        ("llama --set accelerator=null", "names no accelerator"),
        ("moe --set mesh.expert=16", "mesh.expert (16) does not divide model.experts (8)"),
        ("llama --largest --tokens 1T", "--days goes with --largest, and --tokens with both"),
        ("llama --largest --tokens lots --days 3", "--tokens lots is not a number"),
        ("llama --largest --tokens 1T --days nan", "--days is nan"),
        ("llama --largest --tokens 1T --days 3 --mfu 40", "For 40%, write 0.4"),
    ],
)
def test_a_wrong_request_is_explained(refusal, arguments, expected):
    assert expected in refusal("plan", *arguments.split())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_the_size_that_an_estimate_knows_for_a_bundled_tokenizer_is_right(name):
    assert known_vocabulary(make_recipe(tokenizer=name)) == load_tokenizer(name, Storage()).vocab_size
