"""Encode prompts for the model to complete, one in each row."""

from collections import Counter

from trainer.data.stream.corpus import Example
from trainer.spec.recipe.post_training import CUT_OFF
from trainer.spec.sources.fields import typed_value
from trainer.tasks.encodings.columns import Columns, Exchange, read_exchange
from trainer.tasks.encodings.examples import ExampleEncoding, identity_of, prompt_fields, prompt_ids


class PromptEncoding(ExampleEncoding):
    def _read(self, columns: Columns) -> Exchange:
        return read_exchange(columns, answers=0)

    def _examples(self, columns: Columns, tally: Counter[str]) -> list[Example]:
        prompt, _, variables = self._read(columns)
        width = self.spec.row_length
        if isinstance(prompt, str):
            ids = prompt_ids(self.tokenizer, prompt)
        else:
            ids = self._chat.prompt(prompt, variables)
        if len(ids) > width:
            tally[CUT_OFF] += 1
            return []
        record = {name: typed_value(value) for name, value in columns.record.items()} | {"prompt": prompt}
        return [Example(prompt_fields(ids, width), identity_of(ids, len(ids)), record)]


ENCODING = PromptEncoding
