"""Write the files from which transformers gets a model's ids, stop tokens and sampling defaults."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.data.tokenization.chat import Chat
from trainer.spec.families.family import Family
from trainer.spec.sources.files import ADDED_TOKENS, CHAT_TEMPLATE, GENERATION_CONFIG, TOKENIZER_CONFIG
from trainer.weights.export_template import exported_templates
from trainer.weights.export_tokenizer_json import describe_tokenizer
from trainer.weights.opened import InferenceModel

_NEW_PAD = "<|padding|>"
_CUSTOM_MODULE = "tokenization_podctl"
# These keys of the source's config would make transformers depart from the tokenizer's main file.
_DROPPED = (
    *("add_bos_token", "add_eos_token", "add_prefix_space", "split_special_tokens", "fix_mistral_regex"),
    *("added_tokens_decoder", "auto_map", "backend", "chat_template", "processor_class", "tokenizer_file"),
)


class ExportedTokenizer:
    def __init__(self, opened: InferenceModel) -> None:
        self._tokenizer, self._model = opened.tokenizer, opened.model
        source = self._tokenizer.files
        name = "tokenizer.model" if source and source.is_sentencepiece else "tokenizer.json"
        self._main, self._beside = ({name: source.content}, source.beside) if source else ({}, {})
        self._settings = json.loads(self._main.get("tokenizer.json", b"{}"))
        self._source_config = self._read(TOKENIZER_CONFIG)
        self._is_scorer = not opened.model.variant.generates
        self._templates = exported_templates(self._tokenizer, is_scorer=self._is_scorer)
        self._stop_ids = list(dict.fromkeys(Chat(self._tokenizer).stop_ids()))
        self._pad = self._choose_pad() if self._is_scorer else None

    @property
    def rows(self) -> int:
        """The rows that the embedding needs, including any new pad token of a reward model."""
        return max(self._model.vocab_size, self._pad[0] + 1 if self._pad else 0)

    @property
    def ids(self) -> dict[str, Any]:
        """The token ids that go into `config.json`."""
        ends = self._stop_ids if len(self._stop_ids) > 1 else self._stop_ids[0]
        ids = {"bos_token_id": self._tokenizer.start_id, "eos_token_id": ends}
        return ids | ({"pad_token_id": self._pad[0]} if self._pad else {})

    def files(self, family: Family, generation_config: Mapping[str, Any] | None) -> dict[str, bytes]:
        config, templates, files = self._config(), self._templates, dict(self._main)
        added = self._tokenizer.added_beside
        if not self._settings:
            files["tokenizer.json"] = json_file(describe_tokenizer(self._tokenizer))
        elif added:
            config["added_tokens_decoder"] = {
                token: {key: entry[key] for key in entry if key != "id"} for token, entry in added.items()
            }
        if added:
            files[ADDED_TOKENS] = json_file({entry["content"]: token for token, entry in added.items()})
        if isinstance(listed := self._source_config.get("chat_template"), list):
            others = (entry for entry in listed if entry["name"] not in ("default", "tool_use"))
            templates = templates | {entry["name"]: entry["template"] for entry in others}
        if templates.keys() == {"default"}:  # Write it in both places, for older and newer readers.
            config["chat_template"] = templates["default"]
            files[CHAT_TEMPLATE] = templates["default"].encode()
        elif templates:  # A template file would take precedence over this list.
            config["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
        if not family.keeps_tokenizer(self._settings):
            config["auto_map"] = {"AutoTokenizer": [None, f"{_CUSTOM_MODULE}.PodctlTokenizer"]}
            files[f"{_CUSTOM_MODULE}.py"] = Path(__file__).with_name(f"{_CUSTOM_MODULE}.py").read_bytes()
        generation = self._generation(generation_config or self._read(GENERATION_CONFIG))
        return files | {TOKENIZER_CONFIG: json_file(config), GENERATION_CONFIG: json_file(generation)}

    def _config(self) -> dict[str, Any]:
        """A model's own class would rebuild the tokenizer by its rules, so this names the generic one."""
        tokenizer, length = self._tokenizer, self._model.settings.max_length
        config = {"padding_side": "right" if self._is_scorer else "left"}
        config |= {key: value for key, value in self._source_config.items() if key not in _DROPPED}
        return config | {
            **tokenizer.special_by_name,
            **({"pad_token": self._pad[1]} if self._pad else {}),
            **({"model_max_length": length} if length else {}),
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": False,
        }

    def _generation(self, source_config: Mapping[str, Any]) -> dict[str, Any]:
        tokenizer = self._tokenizer
        pad = self._id_of(tokenizer.special_by_name.get("pad_token", ""))
        defaults = {"bos_token_id": tokenizer.start_id} | ({} if pad is None else {"pad_token_id": pad})
        kept = {key: value for key, value in source_config.items() if key != "_from_model_config"}
        return defaults | kept | {key: value for key, value in self.ids.items() if key != "bos_token_id"}

    def _choose_pad(self) -> tuple[int, str]:
        """transformers reads a reward at the last token that is not this one, so it must not end a text."""
        tokenizer, templates = self._tokenizer, "".join(self._templates.values())
        named = tokenizer.special_by_name.get("pad_token")
        free = [
            (token, text)
            for token, text in sorted(tokenizer.special_tokens.items())
            if token < self._model.vocab_size
            and token not in (*self._stop_ids, *tokenizer.leading_ids)
            and text not in templates
        ]
        return min(
            free,
            key=lambda pad: (pad[1] != named, "pad" not in pad[1].lower()),
            default=(tokenizer.vocab_size, _NEW_PAD),
        )

    def _id_of(self, text: str) -> int | None:
        tokenizer = self._tokenizer
        ids = tokenizer.encode_with_special([text])[0].tolist()
        pieces = [tokenizer.special_tokens.get(token) or tokenizer.piece_of(token) for token in ids]
        return ids[0] if pieces == [text] else None

    def _read(self, name: str) -> dict[str, Any]:
        return dict(json.loads(self._beside.get(name, b"{}")))


def json_file(value: Any) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"
