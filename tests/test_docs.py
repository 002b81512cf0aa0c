import doctest
import importlib
import re

import pytest
import typer.main

from podctl.cli.app import build_app
from scripts import reference
from tests.support.cli import ROOT
from tests.support.pages import block_in, commands_in
from trainer.spec.recipe.loader import read_recipe

MANUAL = [page for page in sorted((ROOT / "docs").glob("*.md")) if page.name != "formats.md"]
PAGES = [*ROOT.glob("*.md"), ROOT / "benchmarks/README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def page_id(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", reference.MODULES)
def test_each_reference_is_what_the_code_generates(page):
    written = (reference.FOLDER / f"{page}.md").read_text()

    assert written == reference.render(page), "Run .venv/bin/python -m scripts.reference"


@pytest.mark.parametrize("page", MANUAL, ids=page_id)
def test_each_page_of_the_manual_opens_with_a_command_and_the_readme_leads_to_it(page):
    assert re.match(r"# .*\n\n```sh\n(podctl|scripts/test)", page.read_text())
    assert f"(docs/{page.name})" in (ROOT / "README.md").read_text()


def test_only_the_page_of_evidence_names_a_commit():
    naming = [page.name for page in PAGES if re.search(r"\b(9648203|71a3b95)\b", page.read_text())]

    assert naming == ["evidence.md"]


def test_the_pages_that_the_source_names_exist():
    sources = [
        path for folder in ("podctl", "trainer", "benchmarks") for path in (ROOT / folder).rglob("*.py")
    ]
    named = {page for path in sources for page in re.findall(r"`(docs/[\w/-]+\.md)`", path.read_text())}

    assert "docs/formats.md" in named
    assert [page for page in named if not (ROOT / page).exists()] == []


@pytest.mark.parametrize(
    "module",
    [
        "data.stream.packing",
        "data.stream.shares",
        "data.sources.folders.splits",
        "data.sources.folders.table",
        "models.dispatch",
        "kernels.flash",
        "kernels.matmul_blocks",
        "training.whole_matrices",
        "spec.errors",
        "spec.families.family",
        "spec.parallelism.torus",
    ],
)
def test_the_worked_example_of_each_algorithm_holds(module):
    results = doctest.testmod(importlib.import_module(f"trainer.{module}"))

    assert results.attempted
    assert not results.failed


def test_the_example_recipe_loads(tmp_path):
    example = block_in("docs/recipes.md", "yaml")
    (tmp_path / "example.yml").write_text(example)
    assert read_recipe(tmp_path / "example.yml").resolve().recipe.train.steps == 200


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = (page.parent / path if path else page).read_text()
        headings = [
            re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")
            for title in re.findall(r"^#+ (.*)", target, re.M)
        ]
        assert not anchor or anchor in headings, f"{path}#{anchor}"


def is_its_own_command(group, words):
    return group.invoke_without_command and (not words or words[0].startswith("-"))


def test_every_command_that_is_shown_parses():
    """The walks that need no cloud are also run, in `launch/test_manual.py`."""
    shown = [words for page in PAGES for words in commands_in(page.read_text())]
    app = typer.main.get_command(build_app())
    for words in shown:
        command = app
        while hasattr(command, "commands") and not is_its_own_command(command, words):
            command = command.commands[words.pop(0)]
        command.make_context("podctl", words)
    assert len(shown) > 150
