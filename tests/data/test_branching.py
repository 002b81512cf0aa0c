"""A data position, carried over to another mix."""

import itertools
import json
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.cli import write
from tests.support.corpus import (
    as_array,
    as_saved,
    documents,
    make_pipeline,
    make_recipe,
    on_hosts,
    texts_of,
    texts_until_empty,
)
from trainer.checkpoints.checkpoint import DataPosition
from trainer.data.stream.branching import MixChange, branch_catalog
from trainer.runtime.cluster import Cluster, Membership
from trainer.spec.errors import RequestError
from trainer.spec.recipe.resuming import check_branchable
from trainer.training.input import branch_input

pytestmark = pytest.mark.unit

LANES = [0, 1]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    for seed in range(3):
        (folder / f"{seed}.txt").write_text("\n".join(documents(150, seed, max_words=6)))
    return [{"files": str(folder / f"{seed}.txt")} for seed in range(3)]


def mix(sources, weights, **data):
    """`weights` are by the number of the source, in the order of the list."""
    chosen = [sources[number] | {"weight": weight} for number, weight in weights.items()]
    return make_pipeline(chosen, **{"lanes": 2, "epochs": 1, "shuffle_window": 16, **data})


def branched(parent, positions, branch):
    change = MixChange(parent, branch)
    moved = change.positions(LANES, positions, change.replay(LANES, positions))
    return replace(branch, shuffle_keys=change.shuffle_keys), json.loads(json.dumps(moved))


mixes = st.dictionaries(st.integers(1, 2), st.sampled_from([0.1, 1, 5])).flatmap(
    lambda others: st.permutations([(0, 1), *others.items()]).map(dict)
)


@settings(max_examples=25)
@given(st.lists(st.tuples(mixes, st.integers(1, 4)), min_size=1, max_size=3), mixes)
def test_through_any_branches_a_source_that_stays_gives_each_document_once(sources, earlier, last):
    seen, pipeline, positions = [], None, None
    for weights, steps in [*earlier, (last, None)]:
        branch = mix(sources, weights)
        pipeline, positions = branched(pipeline, positions, branch) if pipeline else (branch, None)
        batches = on_hosts(pipeline, 2, positions)
        trained = list(itertools.islice(batches, steps or 0))
        texts = texts_of(trained) if steps else texts_until_empty(batches)
        assert {int(text[0]) for text in texts} <= set(weights)
        seen += texts
        positions = as_saved(trained[-1]) if steps else None

    assert Counter(text for text in seen if text.startswith("0.")) == Counter(documents(150, 0, max_words=6))


def test_a_branch_resumes_exactly_while_it_still_skips_what_its_parent_had(sources):
    parent = mix(sources, {0: 1, 1: 1}, epochs=None)
    positions = as_saved(next(itertools.islice(on_hosts(parent), 9, None)))
    branch, moved = branched(parent, positions, mix(sources, {2: 1, 1: 3}, epochs=None))
    whole = list(itertools.islice(on_hosts(branch, 1, moved), 60))

    assert "trained" in json.dumps(whole[0].positions)
    for step in (0, 7, 30):
        resumed = itertools.islice(on_hosts(branch, 2, as_saved(whole[step])), 59 - step)
        assert (as_array(resumed) == as_array(whole[step + 1 :])).all()
    tokens = Counter()
    for text in texts_of(whole[:10]):
        tokens[text[0]] += len(text)
    assert tokens["1"] / tokens["2"] == pytest.approx(3, rel=0.35)


@pytest.mark.parametrize(
    ("change", "is_same_mix", "note"),
    [
        ({}, True, None),
        ({"name": "renamed"}, True, None),
        ({"weight": 2}, False, None),
        ({"keep_probability": 0.5}, False, "starts at its beginning"),
    ],
)
def test_only_a_key_that_changes_the_documents_makes_a_source_new(sources, change, is_same_mix, note):
    found = MixChange(make_pipeline(sources[:2]), make_pipeline([sources[0], sources[1] | change]))

    assert found.is_same_mix == is_same_mix
    assert [note in line for line in found.notes()] == [True] * bool(note)


@pytest.mark.parametrize("edited", ["b.txt", "own.py"])
def test_a_branch_reads_edited_data_anew_and_goes_on_in_place_with_an_edited_transform(
    sources, tmp_path, edited
):
    transform = "def mark(record):\n    return {{'text': record['text'] + '{}'}}\n".format
    old, new = documents(3000, 1, max_words=6), documents(90, 2, max_words=6)
    write(tmp_path, {"b.txt": "\n".join(old), "own.py": transform("")})
    both = [sources[0], {"files": str(tmp_path / "b.txt"), "transform": f"{tmp_path}/own.py:mark"}]
    parent = mix(both, {0: 1, 1: 1})
    trained = list(itertools.islice(on_hosts(parent), 110))
    seen = {text for text in texts_of(trained) if text.startswith("1.")}
    assert 1000 < len(seen) < 3000
    saved = SimpleNamespace(
        recipe=SimpleNamespace(stream=parent.spec),
        data=DataPosition(parent.catalog, None, as_saved(trained[-1])),
    )
    write(tmp_path, {edited: "\n".join(new) if edited == "b.txt" else transform("!")})

    catalog = branch_catalog(parent.spec, parent.storage, parent.spec.data, parent.catalog, print)
    notes, todays = [], replace(parent, catalog=catalog)
    branch, positions = branch_input(todays, saved, LANES, Cluster(Membership()), notes.append)

    later = [text for text in texts_until_empty(on_hosts(branch, 2, positions)) if not text.startswith("0.")]
    if edited == "b.txt":
        assert (sorted(later), "starts at its beginning" in notes[0]) == (sorted(new), True)
    else:
        assert "own.py was edited" in notes[0]
        assert {f"{text}!" for text in set(old) - seen} <= set(later) < {f"{text}!" for text in old}


def test_a_branch_may_not_hold_out_what_its_parent_has_trained_on(sources):
    parent, larger = (make_recipe(sources, data={"held_out": {"fraction": share}}) for share in (0.1, 0.5))
    swapped = mix(sources, {1: 1}, held_out={"sources": [sources[0]]})

    with pytest.raises(RequestError, match="would hold out text that the parent has trained on"):
        check_branchable(parent, larger, 10)
    with pytest.raises(RequestError, match=r"since the parent's data\.sources\.0 trains on it"):
        MixChange(mix(sources, {0: 1}), swapped).check_held_out()


def test_a_smaller_held_out_fraction_is_kept_out(sources):
    parent, branch = (mix(sources, {0: 1}, held_out={"fraction": share}) for share in (0.5, 0.3))
    positions = as_saved(next(on_hosts(parent)))

    texts = texts_until_empty(on_hosts(branch, 1, branched(parent, positions, branch)[1]))

    assert len(texts) > 50
    assert not any(map(branch.is_held_out, texts))
