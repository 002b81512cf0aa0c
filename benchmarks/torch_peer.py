"""transformers, timed. It runs in the peers' environment, behind `tests.support.peer.Peer`."""

import functools
import json
import time

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM


@functools.cache
def _trainer(options: str, is_compiled: bool, device: str = "cpu"):
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **json.loads(options))).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    return torch.compile(model) if is_compiled else model, optimizer


def _step(model, optimizer, batch) -> float:
    """With clipping. On a GPU it computes in bfloat16, and keeps the weights in float32."""
    with torch.autocast("cuda", torch.bfloat16, enabled=batch.is_cuda):
        loss = model(input_ids=batch, labels=batch, use_cache=False).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def train(options: dict, is_compiled: bool, ids: list[list[int]]) -> float:
    """Seconds for one step."""
    (model, optimizer), batch = _trainer(json.dumps(options), is_compiled), torch.tensor(ids)
    began = time.perf_counter()
    _step(model, optimizer, batch)
    return time.perf_counter() - began


def train_on_gpu(options: dict, is_compiled: bool, shape: list[int], steps: int) -> list[float]:
    """When each step ended. Reading its loss waits for the card."""
    (model, optimizer), times = _trainer(json.dumps(options), is_compiled, "cuda"), []
    for batch in torch.randint(options["vocab_size"], (steps, *shape), device="cuda"):
        _step(model, optimizer, batch)
        times.append(time.perf_counter())
    return times


@functools.cache
def _published(name: str, dtype: str):
    return AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype)).eval()


def generate(name: str, dtype: str, ids: list[int], count: int) -> tuple[float, list[int]]:
    model, began = _published(name, dtype), time.perf_counter()
    new = model.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False)[0, len(ids) :]
    return time.perf_counter() - began, new.tolist()


def score(name: str, folder: str, task: str, batch_size: int) -> float:
    """Seconds for the harness's own back end, once the model and the task are loaded."""
    from lm_eval import evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    model = HFLM(_published(name, "float32"), tokenizer=name, batch_size=batch_size)
    tasks = TaskManager(include_path=folder, include_defaults=False).load([task])
    began = time.perf_counter()
    evaluate(model, tasks, bootstrap_iters=1000)
    return time.perf_counter() - began


transformers.logging.disable_progress_bar()
