"""Resolve a run's `--env` variables, and decide which of them and of its command line may be stored."""

import os
import re
from collections.abc import Mapping, Sequence

from podctl.runs.records.record import Attempt, UserProgram
from trainer.spec.errors import RequestError

_SECRET_WORD = r"KEY|TOKEN(?!IZER|S)|SECRET|PASS|PWD|(?<![A-Z])PAT(?![A-Z])|CREDENTIAL|AUTH|PRIVATE|WEBHOOK"
_SECRET_NAME = re.compile(_SECRET_WORD, re.IGNORECASE)
_SECRET_VALUE = re.compile(r"://[^/\s]*@|://\S*\?\S*=|\b(hf_|gh[pousr]_|github_pat_|sk-)[\w-]{20}")
_SECRET_ARGUMENT = re.compile(
    rf"""
    ( ({_SECRET_WORD})(WORD|WD|PHRASE|ORIZATION|S)?[=:\s]  # an option or a header whose name ends so
    | (?-i:({_SECRET_WORD})\w*=)                           # a variable with such a word anywhere in its name
    | \blogin\s
    | \s(-u|--user)[=\s]+[^\s:]+:                          # curl's name and password
    ) [\s"']* [^\s"'$-]
    """,
    re.IGNORECASE | re.VERBOSE,
)
_VARIABLE_REFERENCE = re.compile(r"\$\{?\w+\}?")
_HARMLESS_NAME = re.compile(
    r"""
    (JAX|XLA|LIBTPU|TPU|TF_CPP|OMP|MKL|OPENBLAS|CUDA|NCCL|LC)_\w+
    | PATH | PYTHONPATH | PYTHONUNBUFFERED | PYTHONHASHSEED | LD_LIBRARY_PATH | HOME | TMPDIR | LANG | TZ
    | PODCTL_(KERNEL_SIZES | COMPILE_CACHE | COMPILE_CACHE_GIB)
    | WANDB_(PROJECT | ENTITY | MODE | NAME | RUN_GROUP | TAGS)
    | HF_(HOME | HUB_CACHE | HUB_OFFLINE | DATASETS_CACHE) | TOKENIZERS_PARALLELISM
    """,
    re.VERBOSE,
)
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def looks_secret(name: str, value: str) -> bool:
    """A variable that looks secret is not stored, even on this machine."""
    return bool(_SECRET_NAME.search(name) or _SECRET_VALUE.search(value))


def _may_hold_secret(program: UserProgram) -> bool:
    """`--api-key abc` and `HF_TOKEN=abc` may hold a secret, and `--api-key $KEY` does not."""
    text = " ".join([*program.command, program.setup or ""])
    return bool(_SECRET_VALUE.search(text) or _SECRET_ARGUMENT.search(_VARIABLE_REFERENCE.sub("$", text)))


def without_secrets(attempt: Attempt) -> Attempt:
    """Return the attempt without any value that may be secret, since others may read the storage."""
    variables = {
        name: value if value and _HARMLESS_NAME.fullmatch(name) and not looks_secret(name, value) else None
        for name, value in attempt.variables.items()
    } | {name: "" for name, value in attempt.variables.items() if value == ""}
    program = attempt.program
    if program and _may_hold_secret(program):
        program = program.model_copy(update={"command": [], "setup": None})
    return attempt.model_copy(update={"variables": variables, "program": program})


def resolve_variables(
    texts: Sequence[str], earlier: Mapping[str, str | None]
) -> tuple[dict[str, str], dict[str, str | None]]:
    """Return the variables to send, and those to store. A stored None is read from the environment again."""
    kept, sent = dict(earlier), {}
    # `plan` uses these flags too. Store them, so that a resume from another shell compiles the same step.
    if (flags := os.environ.get("LIBTPU_INIT_ARGS")) is not None:  # An empty value turns podctl's flags off.
        kept.setdefault("LIBTPU_INIT_ARGS", flags)
    for text in texts:
        name, is_literal, value = text.partition("=")
        if not _NAME.fullmatch(name):
            raise RequestError(
                "--env takes NAME=VALUE, or a NAME of your own environment.",
                hint="A name is letters, digits and '_', and does not start with a digit.",
            )
        kept[name] = value if is_literal and not looks_secret(name, value) else None
        if is_literal:
            sent[name] = value
    for name, stored in kept.items():
        if name not in sent:
            if stored is None and name not in os.environ:
                raise RequestError(
                    f"The run takes {name} from your environment, where it is not set.",
                    hint=f"Export it, or pass --env {name}=VALUE.",
                )
            sent[name] = os.environ[name] if stored is None else stored
    return sent, kept
