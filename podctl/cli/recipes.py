"""The `recipes` and `schema` commands."""

import json
from typing import Annotated

import typer

from podctl.views import console


def recipes(
    name: Annotated[
        str | None,
        typer.Argument(metavar="[NAME]", help="Print this recipe, or an example such as examples/layer.py."),
    ] = None,
) -> None:
    """List the bundled recipes, or print one.

    Your own recipe can build on one with `extends: NAME`.

    Examples:
        podctl recipes sft
    """
    from podctl.views.lists import recipes_view
    from trainer.spec.errors import RequestError, suggest
    from trainer.spec.package import bundled_examples, bundled_name, bundled_recipes

    files = bundled_recipes() | bundled_examples()
    if name is None:
        texts = {stem: path.read_text(encoding="utf-8") for stem, path in bundled_recipes().items()}
        console.show(recipes_view(texts))
        console.say(f"With code of your own: {', '.join(key for key in files if key.endswith('.py'))}")
    elif bundled_name(name) in files:
        print(files[bundled_name(name)].read_text(encoding="utf-8"), end="")
    else:
        raise RequestError(f"There is no bundled recipe '{name}'.", hint=suggest(name, files, "recipes"))


def schema() -> None:
    """Print the JSON Schema of recipes, for your editor.

    Save it beside your recipes, and start each with the line `# yaml-language-server:
    $schema=recipe.schema.json`. The editor then completes keys, explains them and marks mistakes.

    Examples:
        podctl schema > recipe.schema.json
    """
    from trainer.spec.recipe.json_schema import recipe_json_schema

    print(json.dumps(recipe_json_schema(), indent=2))
