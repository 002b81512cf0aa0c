"""Rewrite chat templates so that `apply_chat_template` alone gives the text that the model saw here."""

import re
from dataclasses import replace

from trainer.data.formats.reader import BadRecord
from trainer.data.tokenization.chat import ASSISTANT, Chat
from trainer.data.tokenization.tokenizer import Tokenizer
from trainer.spec.errors import RequestError

_ANSWER = "\ue000\ue001"  # No template changes these, as they are from the private-use area.
_PASSED_AS_NONE = ("tools", "documents")  # transformers does that if the caller leaves them out.
# Jinja drops the line break after a tag, and `+` keeps the spaces before one.
_WITHOUT_TAIL = """\
{{# A reward is read at the token that ends the last answer, so this leaves out what follows that. #}}
{{% set whole_chat %}}
{template}{{%+ endset %}}
{{% set is_scored = not add_generation_prompt and messages[-1]['role'] == 'assistant' %}}
{{{{ whole_chat[:-{length}] if is_scored and whole_chat.endswith({tail!a}) else whole_chat }}}}"""


def exported_templates(tokenizer: Tokenizer, *, is_scorer: bool) -> dict[str, str]:
    """Return them by transformers' names. A template that was exported before stays as it is."""
    named = {"default": tokenizer.chat_template, "tool_use": tokenizer.tool_template}
    return {
        name: _with_defaults(_without_tail(text, tokenizer) if is_scorer else text, tokenizer)
        for name, text in named.items()
        if text
    }


def _with_defaults(template: str, tokenizer: Tokenizer) -> str:
    """The recipe's `chat_template_kwargs` hold unless a caller passes others."""
    lines = []
    for name, value in tokenizer.template_variables.items():
        is_given = f"{name} is defined" + f" and {name} is not none" * (name in _PASSED_AS_NONE)
        # transformers always passes the special tokens, which would then hide the recipe's values.
        choice = "" if name in tokenizer.special_by_name else f"{name} if {is_given} else "
        lines += [f"{{% set {name} = {choice}{value!a} %}}\n"] * name.isidentifier()
    return template if template.startswith(defaults := "".join(lines)) else defaults + template


def _without_tail(template: str, tokenizer: Tokenizer) -> str:
    """transformers reads a reward at a text's last token, and most templates go on after an answer's end."""
    chat = Chat(replace(tokenizer, chat_template=template, tool_template=None))
    turns = [{"role": "user", "content": "a"}, {"role": ASSISTANT, "content": _ANSWER}]
    try:
        after = chat.render(turns, {"tools": [] if template == tokenizer.tool_template else None})
    except (BadRecord, RequestError):  # Then the model was not trained on such chats either.
        return template
    ends = (re.escape(tokenizer.special_tokens.get(token, _ANSWER)) for token in chat.stop_ids())
    found = re.search(f"{_ANSWER}(?:.*?(?:{'|'.join(ends)}))?(.*)", after, re.DOTALL)
    if not (found and (tail := found[1])):
        return template
    # Jinja would have dropped a line break at the template's end.
    return _WITHOUT_TAIL.format(template=re.sub(r"\r?\n\Z", "", template), length=len(tail), tail=tail)
