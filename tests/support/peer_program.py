"""transformers, as the tests' oracle. It runs in an environment of its own: see `peer.py`."""

import json
import os
import warnings

import torch
import transformers
import transformers.optimization
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer


def has_own_code(name):
    return os.path.exists(f"{name}/modeling_podctl.py")


def load(name, kind=AutoModelForCausalLM):
    if os.path.exists(f"{name}/adapter_config.json") and not os.path.exists(f"{name}/config.json"):
        return load_adapter(name, is_scorer=kind is AutoModelForSequenceClassification)
    model, report = kind.from_pretrained(
        name, dtype=torch.float32, output_loading_info=True, trust_remote_code=has_own_code(name)
    )
    assert not any(report.values()), report
    return model.eval()


def load_adapter(name, is_scorer):
    """It does what `export --adapter` tells the user to do."""
    import peft

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        if not is_scorer:
            return peft.AutoPeftModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
        model = peft.AutoPeftModelForSequenceClassification.from_pretrained(
            name, dtype=torch.float32, num_labels=1
        )
    model.config.get_text_config().pad_token_id = tokenizer_of(name).pad_token_id
    return model.eval()


def tokenizer_of(name, **options):
    return AutoTokenizer.from_pretrained(
        name, **({"trust_remote_code": True} if has_own_code(name) else options)
    )


def make(folder, family, dtype, options):
    """With large weights, and norm scales and biases that are no ones and zeros, so that no term can hide."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **options))
    for name, weight in model.named_parameters():
        weight.normal_(float("norm" in name), 0.25)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size="60KB")


def logits(name, ids, path):
    load(name)(torch.tensor(ids)).logits.numpy().tofile(path)


def score(name, ids):
    return load(name, AutoModelForSequenceClassification)(torch.tensor([ids])).logits.item()


def greedy(name, ids, count):
    return (
        load(name)
        .generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False)[0, len(ids) :]
        .tolist()
    )


def encode(name, text, is_open=False):
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=has_own_code(name))
    if isinstance(text, str):
        return tokenizer(text).input_ids
    return tokenizer.apply_chat_template(text, add_generation_prompt=is_open, return_dict=False)


def rewards(name, chats, padding_side):
    """Return each chat's ids, its reward alone, and its reward in a padded batch."""
    tokenizer, model = tokenizer_of(name), load(name, AutoModelForSequenceClassification)
    tokenizer.padding_side = padding_side
    alone = [tokenizer.apply_chat_template(chat, return_tensors="pt") for chat in chats]
    batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")
    return {
        "ids": [inputs.input_ids[0].tolist() for inputs in alone],
        "alone": [model(**inputs).logits.item() for inputs in alone],
        "padded": model(**batch).logits[:, 0].tolist(),
    }


def answer(name, chat, count):
    """Return the prompt's ids and the new ones. The saved generation_config.json decides all else."""
    inputs = tokenizer_of(name).apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    saved, length = transformers.GenerationConfig.from_pretrained(name), inputs.input_ids.shape[1]
    model = load(name)
    options = {"generation_config": saved} if hasattr(model, "peft_config") else {}
    ids = model.generate(**inputs, **options, max_new_tokens=count)[0].tolist()
    return ids[:length], ids[length:]


def generation_config(name):
    return transformers.GenerationConfig.from_pretrained(name).to_diff_dict()


def chat_ids(name, chats, options):
    return tokenizer_of(name).apply_chat_template(chats, **options).input_ids


def tokenized(name, texts, options):
    tokenizer = tokenizer_of(name, **options)
    return {"ids": tokenizer(texts).input_ids, "length": tokenizer.model_max_length}


def qwen_words():
    from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

    return PRETOKENIZE_REGEX


def encode_bare(name, kind, texts):
    return getattr(transformers, kind).from_pretrained(name)(texts, add_special_tokens=False).input_ids


def decode(name, ids):
    return AutoTokenizer.from_pretrained(name).decode(ids, skip_special_tokens=True)


def harness(name, folder, tasks, length, fewshot, chat):
    """The harness's own `hf` back end: its results, and each task's requests with their answers."""
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    found = simple_evaluate(
        HFLM(name, dtype="float32", device="cpu", max_length=length),
        tasks=tasks,
        task_manager=TaskManager(include_path=folder, include_defaults=False),
        num_fewshot=fewshot,
        apply_chat_template=chat,
        bootstrap_iters=1000,
    )
    answers = {
        task: [
            [asked, answer]
            for one in samples
            for asked, (answer,) in zip(one["arguments"], one["resps"], strict=True)
        ]
        for task, samples in found["samples"].items()
    }
    return json.loads(json.dumps([found["results"], answers], default=float))


def schedule(function, peak, steps, options):
    """The rate at each of its steps, from 0 to `steps`."""
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=peak)
    scheduler = getattr(transformers.optimization, function)(optimizer, **options)
    return [peak * scheduler.lr_lambdas[0](step) for step in range(steps + 1)]


def gemma_layers(config):
    """Its sizes, and each layer's window and RoPE."""
    made = AutoConfig.for_model(**config)
    names = ["hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim"]
    names += [
        "vocab_size",
        "query_pre_attn_scalar",
        "rms_norm_eps",
        "hidden_activation",
        "tie_word_embeddings",
    ]
    layers = [
        [made.sliding_window if kind == "sliding_attention" else None, made.rope_parameters[kind]]
        for kind in made.layer_types
    ]
    return [getattr(made, name) for name in names] + layers


def muon(gradients):
    """How far each step moves a matrix, at a learning rate of 1."""
    weight, moves = torch.zeros_like(torch.tensor(gradients[0])), []
    optimizer = torch.optim.Muon([weight], lr=1, weight_decay=0, adjust_lr_fn="match_rms_adamw")
    for gradient in gradients:
        weight.zero_().grad = torch.tensor(gradient)
        optimizer.step()
        moves.append(weight.tolist())
    return moves


transformers.logging.disable_progress_bar()
torch.set_grad_enabled(False)
