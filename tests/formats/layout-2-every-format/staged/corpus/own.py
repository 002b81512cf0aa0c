import random


def cut(record):
    words = record["text"].split()
    return [" ".join(words[: random.randint(1, len(words))]), words[0]]
