"""The `export` and `generate` commands, and the options that `eval` shares with them."""

import functools
import math
import secrets
import sys
from typing import Annotated, Literal

import typer

from podctl.cli.options import (
    HARDWARE,
    CpuDevices,
    OnPod,
    Platform,
    Project,
    Zone,
    optional_pod,
    output_folder,
    pod_option,
)
from podctl.views import console
from trainer.spec.errors import RequestError

ModelName = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="A run's name, or anything that model.from takes, such as a Hub id or a folder."
    ),
]
Step = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="Use the run's checkpoint of this step. Default: its newest."),
]
OverPod = Annotated[str | None, pod_option("Shard the model over this pod. Default: this machine's CPU.")]
PodPlatform = Annotated[
    Platform | None,
    typer.Option(
        help="Use this kind of device on the pod. Default: its accelerators, or its CPUs if those are busy.",
        rich_help_panel=HARDWARE,
    ),
]
Dtype = Literal["float32", "bfloat16", "float16"]
MAX_TOKENS = 1 << 17
_sampling_option = functools.partial(typer.Option, rich_help_panel="Sampling")
_REWARD_ADAPTER_ADVICE = (
    "peft takes the base's config. So load it with num_labels=1, and then set the config's pad_token_id to "
    "that of this folder's tokenizer."
)
_GENERATOR_ADAPTER_ADVICE = (
    "peft takes the base's stop tokens. So give `generate` this folder's generation_config.json, with "
    "GenerationConfig.from_pretrained."
)


def export(
    model: ModelName,
    out: Annotated[
        str,
        typer.Argument(
            metavar="DIR", help="A new folder, on a disk or in gs://, or that of an unfinished export."
        ),
    ],
    step: Step = None,
    only_adapter: Annotated[
        bool,
        typer.Option(
            "--adapter",
            help="Write only a LoRA run's adapters, as a PEFT folder. The run must have started from a "
            "published model, and left its architecture unchanged.",
        ),
    ] = False,
    dtype: Annotated[
        Dtype | None,
        typer.Option(help="Store this type. Default: the run's precision, or float32 for an adapter."),
    ] = None,
    shard_size: Annotated[
        int,
        typer.Option(min=1, metavar="MIB", help="Limit each file to this size, unless one tensor is larger."),
    ] = 2048,
    pod: OnPod = None,
    zone: Zone = None,
    project: Project = None,
) -> None:
    """Write a model for transformers.

    The folder gets safetensors, the configs, the tokenizer and its chat templates. LoRA is merged. One tensor
    is in memory at a time, and each is checked against its checksum. After an interruption, the same command
    keeps the finished shards and goes on. A sweep's trials go to DIR/RUN.

    podctl uses the model's own transformers class if that gives the same logits. Otherwise it uses qwen2_moe
    for shared experts, cohere2_moe for a parallel block, or a class of its own, which needs
    trust_remote_code=True. A model with a layer of your own cannot be exported.

    A reward model loads as AutoModelForSequenceClassification. Append the end token to plain text that you
    score with it. peft reads its configs from an adapter's base, so the command prints the settings that you
    must pass on.

    Examples:
        podctl export first my-model
        podctl export chat my-adapter --adapter
    """
    from podctl.operations import models
    from podctl.runs.origins import models_named
    from podctl.views.progress import OperationDisplay
    from trainer.spec.recipe.origins import RUN_PREFIX

    to_export = [models.NamedModel.find(name, step, must_generate=False) for name in models_named(model)]
    target = optional_pod(pod, zone, project)
    folder = output_folder(out, "DIR", target)
    shard_bytes = None if only_adapter else shard_size << 20
    for named in to_export:
        out = folder if named.text == model else f"{folder}/{named.text}"
        with OperationDisplay() as display:
            reply = models.export(named, target, display, out, dtype, shard_bytes)
        if kept := reply["kept_bytes"]:
            console.note(f"An earlier try had written {kept / 2**20:,.1f} MiB, which were kept.")
        size = f"{reply['bytes'] / 2**20:,.1f} MiB of {reply['dtype']}"
        source = named.origin.name.removeprefix(RUN_PREFIX)
        console.say(f"{out} holds {source} ({reply['architecture']}): {size}.")
        if reply["has_own_code"]:
            console.say("transformers has no such class of its own, so load it with trust_remote_code=True.")
        if only_adapter:
            console.say(_REWARD_ADAPTER_ADVICE if named.origin.is_scorer else _GENERATOR_ADAPTER_ADVICE)


def generate(
    model: ModelName,
    prompt: Annotated[
        str,
        typer.Argument(metavar="PROMPT", help="The text to continue, or - to read it from standard input."),
    ],
    chat: Annotated[
        bool, typer.Option("--chat", help="Answer the prompt as a user's turn, through the chat template.")
    ] = False,
    system: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Add this system message. Implies --chat.")
    ] = None,
    max_tokens: Annotated[
        int, _sampling_option(min=1, max=MAX_TOKENS, metavar="N", help="Generate at most N tokens.")
    ] = 128,
    temperature: Annotated[
        float, _sampling_option(min=0, metavar="T", help="Sample at this temperature. 0 is greedy.")
    ] = 0,
    top_p: Annotated[
        float,
        _sampling_option(
            metavar="P", help="Sample from the likeliest tokens whose probabilities add up to P."
        ),
    ] = 1,
    seed: Annotated[
        int | None,
        _sampling_option(
            min=0, max=2**31 - 1, metavar="N", help="Seed the sampling. Default: a new seed each time."
        ),
    ] = None,
    step: Step = None,
    pod: OverPod = None,
    platform: PodPlatform = None,
    cpu_devices: CpuDevices = None,
    zone: Zone = None,
    project: Project = None,
) -> None:
    """Continue a prompt, or answer it as a chat.

    Standard output is the new text alone, computed in float32. On a pod, up to four devices split each layer
    and the others split the weights as FSDP does, so each token is slow on a large pod.

    Examples:
        podctl generate first 'Once upon a time'
        podctl generate chat --chat 'Hello!' --temperature 0.7
    """
    from podctl.operations import models
    from podctl.views.progress import OperationDisplay
    from trainer.spec import operations
    from trainer.spec.text import decode

    if not 0 < top_p <= 1 or not math.isfinite(temperature):
        raise RequestError("--top-p should be above 0 and up to 1, and --temperature a finite number.")
    if top_p < 1 and not temperature:
        raise RequestError("--top-p has no effect on the likeliest token.", hint="Add --temperature 1")
    try:
        text = decode(sys.stdin.buffer.read()) if prompt == "-" else prompt
        f"{text}{system}".encode()  # Arguments that are not UTF-8 hold surrogates, which fail here.
    except UnicodeError:
        raise RequestError("The prompt is not UTF-8 text.") from None
    turns = [] if system is None else [{"role": "system", "content": system}]
    turns.append({"role": "user", "content": text})
    named = models.NamedModel.find(model, step, must_generate=True)
    target = models.Target(optional_pod(pod, zone, project), platform, cpu_devices)
    seed = secrets.randbits(31) if seed is None else seed
    sampling = {"max_tokens": max_tokens, "temperature": temperature, "top_p": top_p}
    model_input = turns if chat or system is not None else text
    request = operations.request(
        operations.generate_text, model=named.settings, prompt=model_input, seed=seed, sampling=sampling
    )
    with OperationDisplay() as display:
        reply = target.run("generate", request, named.files, named.launched, display)
    print(console.printable(reply["text"]) if console.out().is_terminal else reply["text"], flush=True)
    if not reply["has_stopped"] and console.err().is_terminal:
        console.note(f"It was cut off at --max-tokens {max_tokens}.")
