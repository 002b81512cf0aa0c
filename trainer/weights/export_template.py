"""Rewrite chat templates so that `apply_chat_template` alone gives the text that the model trained on."""

import re
from dataclasses import replace

from trainer.data.formats.reader import BadRecord
from trainer.data.tokenization.chat import Chat
from trainer.data.tokenization.template import ASSISTANT, USER
from trainer.data.tokenization.tokenizer import Tokenizer
from trainer.spec.errors import RequestError

_EXCHANGE = [{"role": USER, "content": "Is it?"}, {"role": ASSISTANT, "content": "It is"}]
_TODAY = re.compile(r"""strftime_now\((["'])[^"']*\1\)""")
_PASSED_AS_NONE = ("tools", "documents")  # transformers does that if the caller leaves them out.
# Jinja drops the line break after a tag, and `+` keeps the spaces before one.
_ENDING_AS_TRAINED = """\
{{# A reward is read at the token that ends the last answer, so the text has to end with that token. #}}
{{% set whole_chat %}}
{template}{{%+ endset %}}
{{% if not add_generation_prompt and messages[-1]['role'] == 'assistant' and whole_chat.endswith({tail!a}) %}}
{{{{ whole_chat[:(whole_chat | length) - {length}] + {ending!a} }}}}
{{%- else %}}
{{{{ whole_chat }}}}
{{%- endif %}}"""


def exported_templates(tokenizer: Tokenizer, *, is_scorer: bool) -> dict[str, str]:
    """Return the templates under transformers' names. One that was exported before stays as it is."""
    named = {"default": tokenizer.chat_template, "tool_use": tokenizer.tool_template}
    templates = {name: text for name, text in named.items() if text}
    if is_scorer:
        templates = {
            name: _with_fixed_date(_ending_as_trained(text, tokenizer), tokenizer)
            for name, text in templates.items()
        }
    return {name: _with_defaults(text, tokenizer) for name, text in templates.items()}


def _with_fixed_date(template: str, tokenizer: Tokenizer) -> str:
    """transformers gives a template today's date, which would make a reward change from day to day."""

    def rendered_date(call: re.Match[str]) -> str:
        return ascii(Chat(replace(tokenizer, chat_template=f"{{{{ {call[0]} }}}}")).render(_EXCHANGE))

    return _TODAY.sub(rendered_date, template)


def _with_defaults(template: str, tokenizer: Tokenizer) -> str:
    """The recipe's `chat_template_kwargs` hold unless a caller passes others."""
    lines = []
    for name, value in tokenizer.template_variables.items():
        is_given = f"{name} is defined"
        if name in _PASSED_AS_NONE:
            is_given += f" and {name} is not none"
        # transformers always passes the special tokens, which would then hide the recipe's values.
        choice = "" if name in tokenizer.special_by_name else f"{name} if {is_given} else "
        if name.isidentifier():
            lines.append(f"{{% set {name} = {choice}{value!a} %}}\n")
    return template if template.startswith(defaults := "".join(lines)) else defaults + template


def _ending_as_trained(template: str, tokenizer: Tokenizer) -> str:
    """Make the text end with the answer's end token, since transformers reads a reward at the last token.

    Most templates write more after that token, which is cut. A few leave it to the next turn, so it is added.
    """
    chat = Chat(replace(tokenizer, chat_template=template, tool_template=None))
    variables: dict[str, list[str]] = {"tools": []} if template == tokenizer.tool_template else {}
    try:
        text = chat.render(_EXCHANGE, variables)
        ids, answers = chat.answered(_EXCHANGE, [1], variables)[0]
    except (BadRecord, RequestError):  # Then the model was not trained on such chats either.
        return template
    trained = ids[: answers[-1].stop]

    def encode(text: str) -> list[int]:
        return tokenizer.encode_with_special([text])[0].tolist()

    for cut in range(len(text), 0, -1):
        kept, tail = text[:cut], text[cut:]
        ending = tokenizer.text_with_special(trained[len(encode(kept)) :])
        if encode(kept + ending) == trained:
            body = re.sub(r"\r?\n\Z", "", template)  # Jinja would have dropped that line break.
            wrapped = _ENDING_AS_TRAINED.format(template=body, tail=tail, length=len(tail), ending=ending)
            return wrapped if tail or ending else template
    return template
