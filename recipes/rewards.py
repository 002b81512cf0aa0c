"""The reward of `grpo.yml`."""

import re


def _last_number(text):
    numbers = re.findall(r"-?\d[\d,]*(?:\.\d+)?", text)
    return float(numbers[-1].replace(",", "")) if numbers else None


def from_gsm8k(record):
    question = f"{record['question']} Reason step by step, and end with the number."
    return {"prompt": [{"role": "user", "content": question}], "answer": _last_number(record["answer"])}


def is_right(completions, answer):
    pairs = zip(completions, answer, strict=True)
    return [float(_last_number(completion[0]["content"]) == right) for completion, right in pairs]
