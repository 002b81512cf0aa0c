"""Counts attention's products and grid steps beside splash attention's: `python -m benchmarks.attention`.

podctl's kernels run in the interpreter, tiled as on each generation, with heads of 128 in bfloat16. The work
is every product that they execute, masked or not, over that of a causal mask's half of the square. Grid steps
are those of both passes, for one head of one row. Packed rows hold 131,072 tokens of documents whose lengths
are seeded and log-normal, with a mean of 476 tokens, which is about C4's.

Splash attention has the blocks of 2,048 that MaxText tunes for Llama 3.1 8B, and then MaxText's default of
512. Its steps are read from its traced grids, and its products from its mask's active blocks.
"""

import numpy as np

from tests.support.attention_work import MAXTEXT_BLOCK, Work, flash_work, splash_work, web_documents
from trainer.spec.kernel_sizes import RELEASED

TOKENS = 131_072


def show(name: str, length: int, packed: Work, whole: Work) -> None:
    cells = (f"{work.over_causal:.2f} | {work.grid_steps:g}" for work in (packed, whole))
    print(f"| {name} | {length:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    print(f"| | Row | Packed: work | steps | One document: work | steps |\n{'|---' * 6}|")
    for length in (2048, 8192):
        packings = web_documents(TOKENS // length, length), np.ones((1, length), int)
        for name, family, sizes in (("v6e", "v6e", None), ("v3", "v3", None), ("released", "v6e", RELEASED)):
            show(f"podctl, {name}", length, *(flash_work(family, rows, sizes) for rows in packings))
        for block in (MAXTEXT_BLOCK, 512):
            show(f"Splash, blocks of {block:,}", length, *[splash_work(length, block)] * 2)
