"""What `plan` does for a recipe with the user's own layer, optimizer or loss."""

import contextlib
import hashlib
import json
from pathlib import Path

from podctl import shipped
from podctl.deploy.bundle import user_code_files
from podctl.deploy.progress import Progress
from podctl.deploy.tools import run_tool
from podctl.home import home, write_private
from podctl.pods.pod import Pod
from trainer.spec.estimates.workload import OwnSizes
from trainer.spec.package import source_digest
from trainer.spec.recipe.loader import ResolvedRecipe
from trainer.spec.recipe.parts import NamedFiles


def code_of(resolved: ResolvedRecipe) -> NamedFiles | None:
    recipe = resolved.recipe
    return (
        NamedFiles(resolved.places, functions=recipe.own_code, requirements=recipe.requirements)
        if recipe.own_code
        else None
    )


def digest_of(code: NamedFiles) -> str:
    """With the trainer's source, for the key of a kept answer."""
    return source_digest(shipped.LOCK, *map(Path, user_code_files(code))) + ascii(code.requirements)


def own_sizes(resolved: ResolvedRecipe, vocab_size: int, pod: Pod | None, progress: Progress) -> OwnSizes:
    """No formula knows them, so even an estimate has the code traced, which also finds its mistakes."""
    if not (code := code_of(resolved)):
        return OwnSizes()
    request = {"tool": "own_sizes", "recipe": resolved.recipe.to_settings(), "vocab_size": vocab_size}
    key = hashlib.sha256(json.dumps([request, digest_of(code)]).encode()).hexdigest()[:32]
    path = home() / "plans" / f"own-{key}.json"
    with contextlib.suppress(OSError, ValueError, TypeError):
        return OwnSizes(**json.loads(path.read_bytes()))
    progress.say("Tracing your own code, for the sizes of its arrays.")
    found = run_tool(request, code, pod, progress)
    write_private(path, json.dumps(found).encode())
    return OwnSizes(**found)
