"""What a task trains for. The loop and the step know it only as an `Objective`."""

from trainer.objectives.next_token import Answers, NextToken
from trainer.objectives.objective import Objective
from trainer.objectives.policy import Grpo, Ppo
from trainer.objectives.preference import BradleyTerry, Dpo

# By the recipe's `task`.
OBJECTIVES: dict[str, type[Objective]] = {
    "pretrain": NextToken,
    "sft": Answers,
    "dpo": Dpo,
    "reward": BradleyTerry,
    "ppo": Ppo,
    "grpo": Grpo,
}
