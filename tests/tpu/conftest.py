import json

import pytest

from tests.support.bundled import QWEN, RECIPES
from tests.support.cli import ROOT
from tests.support.hub import Hub
from trainer.spec.recipe.loader import read_recipe
from trainer.spec.recipe.origins import Finder


@pytest.fixture(scope="module")
def drafts():
    """Unedited, with a Hub on loopback, and a run of reward.yml for ppo.yml to name."""

    def read(name):
        recipe, _, stage = name.partition("-")
        return read_recipe(ROOT / f"recipes/{recipe}.yml", (), finder).at_stage(stage or None)

    finder = Finder(lambda run: (f"gs://runs/{run}/500", read(run).resolve().recipe.to_settings()))
    files = {"config.json": json.dumps(QWEN).encode()}
    models = dict.fromkeys(["Qwen/Qwen2.5-1.5B", "Qwen/Qwen2.5-1.5B-Instruct"], files)
    with Hub(models=models) as hub, pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_ENDPOINT", hub.url)
        yield {name: read(name) for name in RECIPES}
