"""This runs in the peers' environment, and answers questions on chats with transformers, TRL and datasets."""

import datetime
import functools
import time
from pathlib import Path

from transformers import AutoTokenizer

load = functools.cache(AutoTokenizer.from_pretrained)


def add_tokens(name, folder, special, plain):
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.add_tokens(plain)
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    tokenizer.save_pretrained(folder)


def encode(folder, messages, variables, is_open=False):
    return load(folder).apply_chat_template(messages, add_generation_prompt=is_open, **variables)["input_ids"]


def trained(folder, path, chats):
    """For each chat, return transformers' ids, and the ids and the mask that TRL trains on, or nulls."""
    from trl.chat_template_utils import get_training_chat_template, has_generation_markers

    tokenizer = load(folder)
    tokenizer.chat_template = patched = own = Path(path).read_text()
    if not has_generation_markers(own):
        try:
            patched = get_training_chat_template(tokenizer)
        except Exception:  # TRL has no such template for this one.
            patched = None

    def apply(template, messages, variables):
        wants_mask = has_generation_markers(template)
        variables = variables | {"strftime_now": datetime.date(2024, 7, 26).strftime}  # podctl's fixed day
        try:
            return dict(
                tokenizer.apply_chat_template(
                    messages, chat_template=template, return_assistant_tokens_mask=wants_mask, **variables
                )
            )
        except Exception:  # The template refuses the chat.
            return {}

    found = [(apply(own, *each), apply(patched, *each) if patched else {}) for each in chats]
    return [[own.get("input_ids"), trl.get("input_ids"), trl.get("assistant_masks")] for own, trl in found]


def seconds_to_tokenize(folder, chats):
    """These are the calls that TRL's `SFTTrainer` makes for `assistant_only_loss`."""
    from trl.chat_template_utils import get_training_chat_template

    tokenizer = load(folder)
    options = {"chat_template": get_training_chat_template(tokenizer), "return_assistant_tokens_mask": True}
    started = time.perf_counter()
    for messages in chats:
        tokenizer.apply_chat_template(messages, **options)
    return time.perf_counter() - started


def save_with_datasets(records, path, uses_json):
    import datasets

    # `datasets` 5 takes objects of different shapes for JSON, unless it is given a table.
    if uses_json:
        data = datasets.Dataset.from_list(records, on_mixed_types="use_json")
    else:
        import pyarrow

        data = datasets.Dataset(pyarrow.Table.from_pylist(records))
    suffix = Path(path).suffix
    {".parquet": data.to_parquet, ".csv": data.to_csv, ".jsonl": data.to_json, "": data.save_to_disk}[suffix](
        path
    )
    return str(data.features)
