"""Applies the special tokens of a Hugging Face tokenizer's files: those added to its vocabulary, and around a text."""

from typing import Any

import tokenizers
from tokenizers import AddedToken

# These are in the order in which `transformers` gives ids to those that the vocabulary lacks.
_NAMED = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def content_of(token: str | dict[str, Any] | None) -> str | None:
    """Returns the text of a token, which the settings give either alone or in a mapping with its flags."""
    return token.get("content") if isinstance(token, dict) else token


def merged_settings(config: dict[str, Any], special_map: dict[str, Any]) -> dict[str, Any]:
    """Merges a tokenizer's two files of settings.

    `transformers` reads special_tokens_map.json only beside a tokenizer_config.json that lists no added tokens.
    """
    return config if "added_tokens_decoder" in config else config | special_map


def add_tokens(pipeline: tokenizers.Tokenizer, settings: dict[str, Any], added_tokens: dict[str, int]) -> bool:
    """Adds what only `settings` or added_tokens.json name, as `transformers` does. Returns whether there was any."""
    special = _special_tokens(settings)
    present = pipeline.get_added_tokens_decoder()
    if "added_tokens_decoder" in settings:
        listed = {int(number): _added_token(token) for number, token in settings["added_tokens_decoder"].items()}
    else:
        names = {token.content for token in special}
        listed = {
            number: AddedToken(text, normalized=text not in names, special=text in names)
            for text, number in added_tokens.items()
        } | present
    known = {repr(token) for token in present.values()}
    new = [token for _, token in sorted(listed.items()) if repr(token) not in known]
    texts = {token.content for token in [*present.values(), *new]}
    for token in special:
        if token.content not in texts:
            texts.add(token.content)
            new.append(token)
    pipeline.add_tokens(new)
    return bool(new)


def template_of(pipeline: tokenizers.Tokenizer) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the tokens that the post-processor puts before a text, and those that it puts after."""
    if pipeline.post_processor is None:
        return (), ()
    one_word = tokenizers.Tokenizer(tokenizers.models.WordLevel({"word": 0}, "word")).encode("word")
    framed = pipeline.post_processor.process(one_word)
    at = framed.special_tokens_mask.index(0)
    return tuple(framed.ids[:at]), tuple(framed.ids[at + 1 :])


def _special_tokens(settings: dict[str, Any]) -> list[AddedToken]:
    others = [value for key, value in settings.items() if key.endswith("_token") and key not in _NAMED]
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    if isinstance(extra, dict):
        extra = extra.values()
    tokens = [*map(settings.get, _NAMED), *others, *extra]
    return [
        _added_token(token, special=True) for token in tokens if isinstance(token, str | dict) and content_of(token)
    ]


def _added_token(token: str | dict[str, Any], **forced: bool) -> AddedToken:
    flags = {flag: token[flag] for flag in _FLAGS if flag in token} if isinstance(token, dict) else {}
    return AddedToken(content_of(token), **flags | forced)
