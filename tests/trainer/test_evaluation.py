"""The evaluator against one request at a time on one device, and against the harness's own back end."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.checkpoints import save_random_model
from tests.support.cli import write
from tests.support.corpus import model_of
from tests.support.peer import SMOL, opened, own_outputs, recipe_from
from tests.support.shards import encoded
from tests.support.tasks import KINDS, write_tasks
from trainer.data.sources.storage import Storage
from trainer.evaluation.evaluator import Evaluator, Prompt
from trainer.evaluation.packing import pack, row_fields, target_places
from trainer.evaluation.perplexity import Perplexity, scoring_stream
from trainer.models.sampling import Sampling
from trainer.operations.models import generate
from trainer.runtime.cluster import Cluster, Membership
from trainer.spec.recipe.evaluation import Eval
from trainer.weights.opened import InferenceModel

ALONE = Cluster(Membership())
_ids = st.lists(st.integers(1, 3), min_size=1, max_size=2) | st.lists(
    st.integers(1, 9), min_size=40, max_size=90
)


@given(st.lists(st.tuples(_ids, st.lists(_ids, min_size=1, max_size=5)), min_size=1, max_size=6), st.data())
def test_each_target_follows_exactly_its_own_tokens_in_a_packed_row(groups, data):
    requests = [(context, rest) for context, continuations in groups for rest in continuations]
    window = data.draw(st.none() | st.integers(1, 100))
    rows, width = pack(requests, dim=64)
    fields, keys, seen = row_fields(rows, len(rows) + 1, width, window), np.arange(width), []

    for index, row in enumerate(rows):
        own = {name: field[index] for name, field in fields.items()}
        for number, places in target_places(row):
            context, continuation = requests[number]
            seen.append(number)
            assert own["targets"][places].tolist() == continuation
            for length, source in enumerate(own["sources"][places], len(context)):
                first, last, gap_start, gap_end = own["spans"][source]
                visible = (first <= keys) & (keys <= last) & ((keys < gap_start) | (gap_end <= keys))
                wanted = range(length)[-(window or length) :]
                assert own["positions"][visible].tolist() == list(wanted)
                assert own["inputs"][visible].tolist() == (context + continuation)[wanted.start : length]
    assert sorted(seen) == list(range(len(requests)))


def test_rows_are_full_and_hold_a_context_once():
    rng = np.random.default_rng(0)
    contexts = [rng.integers(999, size=rng.integers(20, 120)).tolist() for _ in range(300)]
    requests = [(context, [1] * rng.integers(5, 40)) for context in contexts for _ in range(4)]
    rows, width = pack(requests, dim=2048)
    needed = sum(map(len, contexts)) + sum(len(rest) - 1 for _, rest in requests)
    assert needed / (len(rows) * width) > 0.9


def sharded(folder, devices, **model):
    recipe = recipe_from(folder, model={"from": str(folder), **model})
    return InferenceModel.of(model_of(recipe), Storage(), ALONE, jax.devices()[:devices])


MODELS = {
    "dense": ({}, 8, {}),
    "windowed, through the kernel": (
        {"sliding_window": 7, "tied_embeddings": True},
        2,
        {"attention": "pallas"},
    ),
    "local and global": (
        {"sliding_window": 7, "global_every": 2, "local_rope_theta": 30},
        2,
        {"attention": "pallas"},
    ),
    "experts": ({"experts": 4, "shared_experts": 1, "kv_heads": 1, "capacity_factor": 0.5}, 8, {}),
    "a pod that does not divide it": ({"parallel_block": True}, 3, {}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.long_except("dense")
def test_a_mesh_scores_and_generates_as_one_device_does_and_compiles_once(tmp_path, name):
    sizes, devices, options = MODELS[name]
    one, many = opened(save_random_model(tmp_path, model=sizes)), sharded(tmp_path, devices, **options)
    ids = np.random.default_rng(0).integers(256, size=(120, 150))
    ids[:, :130] = ids[::3, :130].repeat(3, axis=0)
    logits = jax.nn.log_softmax(own_outputs(one.model, one.load(), ids))
    expected = np.take_along_axis(np.asarray(logits)[:, :-1], ids[:, 1:, None], axis=-1)[..., 0]
    ends = [131 + number % 20 for number in range(len(ids))]
    requests = [(row[:130].tolist(), row[130:end].tolist()) for row, end in zip(ids, ends, strict=True)]
    requests.append((ids[0, :9].tolist(), [int(logits[0, 8].argmax())]))
    evaluator, weights = Evaluator(many.model, many.tokenizer, ALONE), many.load()

    *scored, likeliest = evaluator.run(weights, lambda: evaluator.score(requests))

    for row, found, end in zip(expected, scored, ends, strict=True):
        np.testing.assert_allclose(found.log_probabilities, row[129 : end - 1], atol=1e-3)
    assert (likeliest.is_greedy, scored[5].is_greedy, len(evaluator.compiled)) == (True, False, 1)
    held = sum(leaf.addressable_shards[0].data.size for leaf in jax.tree.leaves(weights))
    assert devices == 3 or held < 1.5 * sum(leaf.size for leaf in jax.tree.leaves(weights)) / devices
    rules = Sampling(12, 1.0, 0.9) if devices == 8 else Sampling(12, 0)
    assert generate(many, "Once upon", 7, rules) == generate(one, "Once upon", 7, rules)


@pytest.mark.slow
def test_each_row_stops_at_its_own_text_and_draws_what_it_would_alone(tmp_path):
    model = opened(save_random_model(tmp_path))
    evaluator, weights, rules = (
        Evaluator(model.model, model.tokenizer, ALONE),
        model.load(),
        Sampling(40, 1.0),
    )
    prompts = [Prompt([257, *range(65, 70 + seed)], seed, []) for seed in range(19)]

    def written(prompts):
        return evaluator.run(weights, lambda: evaluator.generate(prompts, [999], rules))

    free = written(prompts)
    assert written(prompts[::-1]) == free[::-1]
    end = next(at for at in range(2, 40) if max(free[3][at - 2 : at]) < 128)
    prompts[3] = prompts[3]._replace(stop_texts=["", bytes(free[3][end - 2 : end]).decode()])
    assert written(prompts) == [*free[:3], free[3][:end], *free[4:]]
    assert len(evaluator.compiled) == 2


@pytest.mark.slow
@pytest.mark.parametrize("tokenizer", ["bytes", SMOL])
def test_bits_per_byte_counts_the_texts_bytes_wherever_a_row_cuts_a_character(tmp_path, tokenizer):
    lines = ["Shards and lanes. " * 3, "東京の猫は🦉と話す。" * 4, " før  \tx"]
    save_random_model(tmp_path / "run", model={"vocab_size": 49152 if tokenizer == SMOL else None})
    data = {"sources": [{"files": str(write(tmp_path, {"a.jsonl": encoded("a.jsonl", lines)}) / "a.jsonl")}]}
    recipe = recipe_from(tmp_path / "run", tokenizer=tokenizer, data=data)
    stream = scoring_stream(model_of(recipe), recipe.data.sources[0], 7, is_chat=False)
    model = InferenceModel.of(model_of(recipe), Storage())
    evaluator, source = (
        Evaluator(model.model, model.tokenizer, ALONE),
        Perplexity(stream, model.tokenizer, Storage()),
    )

    found = evaluator.run(model.load(), lambda: source.measure(evaluator, None, lambda *_: None))

    bits = found["loss"] * found["tokens"] / np.log(2)
    assert (found["is_whole"], bits / found["bits_per_byte"]) == (
        True,
        pytest.approx(len("".join(lines).encode())),
    )


@pytest.fixture(scope="module")
def smol():
    model = opened(SMOL)
    return model, Evaluator(model.model, model.tokenizer, ALONE), model.load()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tasks", "length", "fewshot", "chat"),
    [(list(KINDS), 64, None, False), (["choices", "capitals"], 512, 1, True)],
    ids=["cut to a row", "a chat with an example"],
)
@pytest.mark.long
def test_each_request_to_smollm2_agrees_with_the_harnesss_own_back_end(
    peer, smol, tmp_path, monkeypatch, tasks, length, fewshot, chat
):
    from trainer.evaluation.tasks import Tasks

    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (model, evaluator, weights), folder, notes = smol, write_tasks(tmp_path / "tasks"), []
    results, expected = peer("harness", SMOL, folder, tasks, length, fewshot, chat)
    wanted = Eval(tasks=tasks, include_path=str(folder), num_fewshot=fewshot, chat=chat)
    loaded = Tasks(wanted, model.tokenizer, Storage())

    found = evaluator.run(weights, lambda: loaded.score(evaluator, length, notes.append))

    for name, task in loaded.by_name.items():
        for request, (asked, answer) in zip(task.instances, expected[name], strict=True):
            assert list(request.args) == asked
            if name == "capitals":
                assert request.resps == [answer]
                continue
            tolerance = 1e-3 * len(model.tokenizer.encode([asked[-1]])[0])
            assert np.ravel(request.resps).tolist() == pytest.approx(np.ravel(answer).tolist(), abs=tolerance)
        assert found["results"][name] == pytest.approx(results[name], abs=1e-3)
    assert any("Tokyo" in answer for _, answer in expected["capitals"])
    assert ["was cut off, to fit" in note for note in notes] == [True] * (length == 64)
