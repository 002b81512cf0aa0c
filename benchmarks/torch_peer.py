"""transformers, timed. It runs in the peers' environment, behind `tests.support.peer.Peer`."""

import functools
import json
import sys
import time

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM


@functools.cache
def _trainer(options: str, is_compiled: bool):
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **json.loads(options))).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    return torch.compile(model) if is_compiled else model, optimizer


def train(options: dict, is_compiled: bool, ids: list[list[int]]) -> float:
    """Seconds for one step, with clipping."""
    (model, optimizer), batch = _trainer(json.dumps(options), is_compiled), torch.tensor(ids)
    began = time.perf_counter()
    model(input_ids=batch, labels=batch, use_cache=False).loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return time.perf_counter() - began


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


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    answers, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        function, *arguments = json.loads(line)
        print(json.dumps(globals()[function](*arguments)), file=answers, flush=True)
