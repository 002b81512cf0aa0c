"""Made-up benchmark tasks of all three kinds, in the harness's YAML."""

import json
import random

from tests.support.cli import write

_THINGS = ["pod", "worker", "river", "kettle", "Zürich train", "garden", "old map", "compiler", "lantern"]
_DEEDS = ["waits by", "is older than", "follows", "was painted like", "never finds", "stands behind"]
_CAPITALS = {"Norway": "Oslo", "France": "Paris", "Japan": "Tokyo", "Peru": "Lima", "Egypt": "Cairo"}

KINDS = {
    "choices": """\
output_type: multiple_choice
doc_to_text: "{{story}}"
doc_to_choice: endings
doc_to_target: right
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
  - {metric: acc_norm, aggregation: mean, higher_is_better: true}
""",
    "rolling": """\
output_type: loglikelihood_rolling
doc_to_text: ""
doc_to_target: "{{text}}"
metric_list: [{metric: bits_per_byte}, {metric: byte_perplexity}]
""",
    "capitals": """\
output_type: generate_until
doc_to_text: "{{before}}Q: What is the capital of {{country}}?\\nA:"
doc_to_target: " {{capital}}"
generation_kwargs: {until: [".", "\\nQ"], max_gen_toks: 10, do_sample: false}
metric_list: [{metric: exact_match, aggregation: mean, higher_is_better: true}]
""",
}


def sentences(rng, count):
    parts = ([rng.choice(words) for words in (_THINGS, _DEEDS, _THINGS)] for _ in range(count))
    return " ".join("The {} {} the {}.".format(*each) for each in parts)


def stories(count, context=(1, 12), endings=(1, 2), choices=4):
    """`context` and `endings` bound their numbers of sentences."""
    rng = random.Random(0)
    return [
        {
            "story": sentences(rng, rng.randint(*context)),
            "endings": [sentences(rng, rng.randint(*endings)) for _ in range(choices)],
            "right": rng.randrange(choices),
        }
        for _ in range(count)
    ]


def task_yaml(name, kind, data, more=""):
    source = f"dataset_path: json\ndataset_kwargs: {{data_files: {{test: {json.dumps(str(data))}}}}}\n"
    return f"task: {name}\n{source}test_split: test\nfewshot_split: test\n{KINDS[kind]}{more}"


def as_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def write_tasks(folder, is_relative=False):
    """Some contexts have over a hundred tokens, and one choice has a single one."""
    rng = random.Random(1)
    records = {
        "choices": [*stories(5), {"story": "Two and two make", "endings": ["4", "five", "a"], "right": 0}],
        "rolling": [{"text": sentences(rng, count)} for count in (1, 4, 22)],
        "capitals": [
            {"before": sentences(rng, 3 * number), "country": country, "capital": capital}
            for number, (country, capital) in enumerate(_CAPITALS.items())
        ],
    }
    for name in KINDS:
        data = f"{name}.jsonl" if is_relative else folder / f"{name}.jsonl"
        write(folder, {f"{name}.yaml": task_yaml(name, name, data), f"{name}.jsonl": as_lines(records[name])})
    return folder
