"""What `--help` and `schema` print."""

import json
import re

import jsonschema
import pytest

from podctl.cli.app import COMMANDS
from tests.support.pages import block_in
from trainer.spec.recipe.yaml_file import parse_yaml

NAMES = [name for section in COMMANDS.values() for name in section]


@pytest.fixture
def help_of(in_process, podctl):
    podctl.variables["COLUMNS"] = "80"

    def run(name=""):
        status, output, notes = in_process(*name.split(), "--help")
        assert (status, notes) == (0, "")
        return output

    return run


def headings(text):
    return re.findall(r"(?m)^(\w.*):$", text)


def test_the_commands_are_grouped_and_each_has_a_whole_sentence_on_one_line(help_of):
    text = help_of()

    assert headings(text)[:7] == ["Train", "Watch", "Experiments", "Models", "Data", "Pod shells", "Pods"]
    assert [name for name in NAMES if not re.search(rf"(?m)^  {name}  +[A-Z].*\w\.$", text)] == []
    assert max(map(len, text.splitlines())) < 80


@pytest.mark.parametrize("name", [*NAMES, "pod", "data"])
def test_a_commands_help_fits_the_terminal_and_ends_with_examples_of_it(help_of, name):
    text, _, examples = help_of(name).partition("\nExamples:\n")

    assert max(map(len, text.splitlines())) < 80
    assert max(len(re.findall(r"(?m)^  -", section)) for section in text.split("\n\n")) <= 8
    assert examples
    assert all(line.startswith(f"  podctl {name}") for line in examples.splitlines())


def test_a_long_list_of_options_is_grouped_and_a_short_one_is_not(help_of):
    assert headings(help_of("launch"))[2:6] == ["Hardware", "Recovery", "Google Cloud", "Your own program"]
    assert headings(help_of("forward")) == ["Arguments", "Options", "Examples"]
    assert "\n  RUN[@STEP] " in help_of("branch")
    assert "\n  RUN... " in help_of("report")
    assert "node[01-16]" in help_of("pod add")
    assert re.search(r"--timeout SECONDS +Kill the run .* Default:\s+600\.", help_of("stop"))


def test_the_printed_schema_accepts_the_readmes_recipe_and_refuses_a_misspelt_key(in_process):
    validator = jsonschema.Draft7Validator(json.loads(in_process("schema")[1]))
    text = block_in("README.md", "yaml")

    assert validator.is_valid(parse_yaml(text, "tune.yml").value)
    assert not validator.is_valid(parse_yaml(text.replace("epochs", "epoch"), "tune.yml").value)
