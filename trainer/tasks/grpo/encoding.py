"""Prompts."""

from trainer.tasks.common.prompts import PromptEncoding

ENCODING = PromptEncoding
