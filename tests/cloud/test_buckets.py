"""The checks of a bucket that a run is to save to."""

import pytest

from podctl.runs.jobs.trainer_checks import check_buckets
from tests.support.buckets import BUCKET, SOFT_DELETE, ZONAL, Buckets
from tests.support.cli import ROOT
from trainer.spec.accelerators import parse_accelerator
from trainer.spec.errors import RequestError
from trainer.spec.recipe.loader import read_recipe

FOLDER = f"gs://{BUCKET}/runs"


@pytest.fixture
def bucket(monkeypatch):
    with Buckets() as server:
        server.may_get_bucket = True
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
        yield server


def check_llama(*overrides):
    recipe = read_recipe(ROOT / "recipes/llama.yml", overrides).resolve().recipe
    check_buckets(FOLDER, recipe, parse_accelerator("v3-128").peak_flops)


def test_soft_delete_is_refused_with_the_command_that_turns_it_off(bucket):
    check_llama()
    bucket.metadata |= SOFT_DELETE

    # A save every 30 minutes makes 336 in seven days, of which the newest three are not deleted.
    with pytest.raises(RequestError, match="That would be about 333 checkpoints") as refusal:
        check_llama()

    assert f"gcloud storage buckets update gs://{BUCKET} --clear-soft-delete" in refusal.value.hint


@pytest.mark.parametrize(
    "override", ["checkpoint.allow_soft_delete=true", "train.steps=2100", "checkpoint.keep=40"]
)
def test_soft_delete_is_accepted_if_it_is_allowed_or_holds_little(bucket, override):
    bucket.metadata |= SOFT_DELETE
    with pytest.raises(RequestError):
        check_llama()

    check_llama(override)


def test_a_zonal_bucket_is_refused_by_name_if_this_machine_may_read_that(bucket):
    bucket.metadata |= ZONAL
    with pytest.raises(RequestError, match=r"zonal \(Rapid\)"):
        check_llama()

    bucket.may_get_bucket = False
    check_llama()


def test_a_launch_makes_both_checks_and_leaves_no_run(bucket, podctl, recipe, refusal):
    podctl.variables["STORAGE_EMULATOR_HOST"] = bucket.url
    launch = ["launch", recipe, "--pod=local:1", f"--storage={FOLDER}", "--detach"]

    bucket.metadata |= SOFT_DELETE
    assert "--clear-soft-delete" in refusal(*launch, "--set=train.steps=500", "--set=checkpoint.every=1")
    bucket.metadata |= ZONAL
    assert "zonal (Rapid)" in refusal(*launch)
    assert not list(podctl.home.glob("runs/*"))
