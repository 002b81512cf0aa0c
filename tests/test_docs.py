import re
import runpy

import pytest
import typer.main

from podctl.cli.main import app
from podctl.planning.report import Plan
from podctl.runs.records.scores import Score
from podctl.runs.records.snapshot import Snapshot, WorkerStatus
from podctl.tools.bench import Bench, WorkerBench
from tests.support.cli import ROOT
from tests.support.pages import commands_in
from trainer.spec.recipe.loader import read_recipe

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_recipe_reference_is_what_the_schema_generates():
    script = runpy.run_path(str(ROOT / "scripts" / "recipe_reference.py"))
    assert script["PAGE"].read_text() == script["render"](), "Run scripts/recipe_reference.py."


def test_every_option_and_status_field_is_documented():
    def options(command):
        yield from (option for parameter in command.params for option in parameter.opts if option[:2] == "--")
        for inner in getattr(command, "commands", {}).values():
            yield from options(inner)

    text = "".join(
        (ROOT / "docs" / name).read_text()
        for name in (
            "commands.md",
            "watching.md",
            "recovery.md",
            "data-commands.md",
            "pods.md",
            "cloud-tpu.md",
            "tools.md",
            "programs.md",
            "planning.md",
            "weights.md",
            "evaluation.md",
        )
    )
    names = {
        *options(typer.main.get_command(app)),
        *Snapshot.model_fields,
        *WorkerStatus.model_fields,
        *Score.model_fields,
        *Plan.model_fields,
        *Bench.model_fields,
        *WorkerBench.model_fields,
    }
    assert len(names) > 30
    assert {name for name in names if not re.search(rf"[` ]{name}\b", text)} == set()


def test_the_example_recipe_loads(tmp_path):
    example = re.search(r"```yaml\n(.*?)```", (ROOT / "docs" / "recipes.md").read_text(), re.DOTALL)[1]
    (tmp_path / "example.yml").write_text(example)
    assert read_recipe(tmp_path / "example.yml").resolve().recipe.train.steps == 200


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = (page.parent / path if path else page).read_text()
        headings = [
            re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")
            for title in re.findall(r"^#+ (.*)", target, re.M)
        ]
        assert not anchor or anchor in headings, f"{path}#{anchor}"


def test_every_command_that_is_shown_parses():
    """The walks that need no cloud are also run, in `launch/test_manual.py`."""
    shown = [words for page in PAGES for words in commands_in(page.read_text())]
    for words in shown:
        command = typer.main.get_command(app)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_context("podctl", words)
    assert len(shown) > 60
