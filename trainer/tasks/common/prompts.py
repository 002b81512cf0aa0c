"""Prompts, one in a row, for the model to complete."""

from collections import Counter

from trainer.data.formats.reader import BadRecord, Record
from trainer.data.stream.example import Example
from trainer.spec.recipe.post_training import CUT_OFF
from trainer.tasks.common import columns
from trainer.tasks.common.examples import ExampleEncoding, identity_of, prompt_fields, prompt_ids


class PromptEncoding(ExampleEncoding):
    def encode(self, record: Record, tally: Counter[str]) -> Example | None:
        prompt, width = columns.question(record), self.spec.row_length
        if not prompt:
            raise BadRecord("the prompt is empty")
        if isinstance(prompt, str):
            ids = prompt_ids(self.tokenizer, prompt)
        else:
            ids = self._chat.prompt(prompt, columns.template_variables(record))
        if len(ids) > width:
            tally[CUT_OFF] += 1
            return None
        return Example(prompt_fields(ids, width), identity_of(ids, len(ids)), {**record, "prompt": prompt})
