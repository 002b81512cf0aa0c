"""This is the tokenizer just as its files describe it. Loading it needs no `trust_remote_code`.

For a `qwen2` model, `AutoTokenizer` puts Qwen's own rules in their place unless the folder names a class
of its own. So `podctl export` copies this file beside such a model if it has another tokenizer.
"""

from transformers import PreTrainedTokenizerFast


class PodctlTokenizer(PreTrainedTokenizerFast):
    pass
