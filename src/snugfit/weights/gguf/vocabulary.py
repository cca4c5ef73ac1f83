"""A tokenizer, to and from a GGUF file's metadata. It gives the tokens that llama.cpp does."""

import json
import re
from typing import Any

import tokenizers
import transformers
from gguf import TokenType
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers

from snugfit.errors import DataError
from snugfit.weights.gguf import TURN_ENDS
from snugfit.weights.gguf.header import Header

_KEY = "tokenizer.ggml."
_SPACE = "\u2581"
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}

_ENDINGS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_letters(digits: str) -> str:
    return rf"{_ENDINGS}|{_BEFORE_WORD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, ending: str) -> str:
    words = (f"{_BEFORE_WORD}{_UPPER}{a}{_LOWER}{b}{ending}" for a, b in ("*+", "+*"))
    return rf"{'|'.join(words)}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


# By llama.cpp's names for them: how text is cut into words, and whether a word that is in the
# vocabulary is taken whole, before any merge.
_SPLITS: dict[str, tuple[tuple[str, ...], bool]] = {
    "gpt-2 phi-2 mpt olmo jais": ((_GPT2,), False),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": ((r"\p{N}", _GPT2), False),
    "llama-bpe llama3 llama-v3 falcon3 pixtral": ((_by_letters(r"\p{N}{1,3}"),), True),
    "dbrx smaug-bpe": ((_by_letters(r"\p{N}{1,3}"),), False),
    "qwen2 deepseek-r1-qwen stablelm2": ((_by_letters(r"\p{N}"),), False),
    "tekken": ((_by_case(r"\p{N}", ""),), True),
    "gpt-4o": ((_by_case(r"\p{N}{1,3}", _ENDINGS + "?"),), False),
    "default": ((r"[\p{P}\$\+<=>\^~\|]+", _GPT2, r"\p{N}+", "[0-9][0-9][0-9]"), False),
}

# Its markers swallow the white space after them. llama.cpp knows that by the model's name.
_PHI_3 = re.compile("phi-?3", re.IGNORECASE)

# It tells the ways to cut text apart.
_SAMPLE = "It's 1234567 McCoy'S  naïve\n\n\tΩmega-cats (ran)/\n, 走った!  x_y 3.14 $5.\n end "


def read_tokenizer(header: Header) -> Any:
    for key in ("model", "tokens"):
        header.require(_KEY + key)
    try:
        return _build(header.metadata)
    except (LookupError, TypeError) as error:
        raise DataError(f"{header.path} has a tokenizer that cannot be used: {error}.") from error


def describe_tokenizer(tokenizer: Any, count: int, name: str) -> dict[str, Any]:
    """`count` is the model's rows for tokens. llama.cpp takes rules from its `name` too."""
    model = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    if model["type"] != "BPE":
        raise DataError(f"snugfit cannot write a GGUF file with a {model['type']} tokenizer.")
    is_bytes = not model.get("byte_fallback")
    texts, kinds = [f"[PAD{at}]" for at in range(count)], [TokenType.UNUSED] * count
    for text, at in tokenizer.get_vocab().items():
        if at < count:
            is_byte = not is_bytes and re.fullmatch("<0x[0-9A-F]{2}>", text)
            texts[at], kinds[at] = text, TokenType.BYTE if is_byte else TokenType.NORMAL
    for at, token in tokenizer.added_tokens_decoder.items():
        if at < count and (token.special or token.content in TURN_ENDS):
            kinds[at] = TokenType.UNKNOWN if token.content == "<unk>" else TokenType.CONTROL
        elif at < count:
            texts[at], kinds[at] = token.content.replace(_SPACE, " "), TokenType.USER_DEFINED
    bare, full = (tokenizer("a", add_special_tokens=adds)["input_ids"] for adds in (False, True))
    own: dict[str, Any] = {
        "tokens": [text.encode() for text in texts],
        "token_type": list(map(int, kinds)),
        "add_bos_token": full != bare and full[0] == tokenizer.bos_token_id,
        "add_eos_token": False,
    }
    for role, stored in _ROLES.items():
        if (at := getattr(tokenizer, f"{role}_token_id")) is not None and at < count:
            own[f"{stored}_token_id"] = at
    merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]
    if is_bytes:
        own |= {"model": "gpt2", "pre": _name_split(tokenizer, bool(model.get("ignore_merges")))}
        own["merges"] = [" ".join(pair).encode() for pair in merges]
    else:
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        own |= {"model": "llama", "pre": "default"}
        own["scores"] = [-float(ranks.get(text, len(merges))) for text in texts]
        own["add_space_prefix"] = tokenizer.convert_ids_to_tokens(bare)[0].startswith(_SPACE)
    metadata = {_KEY + key: value for key, value in own.items()}
    swallows = any(token.rstrip for token in tokenizer.added_tokens_decoder.values())
    if swallows and {"</s>", "<|endoftext|>"} <= {*texts}:
        metadata["general.name"] = name if _PHI_3.search(name) else f"{name} (Phi-3)"
    else:
        metadata["general.name"] = _PHI_3.sub("Phi 3", name)
    if _ids(_build(metadata)) != _ids(tokenizer):
        raise DataError("llama.cpp would cut text into other tokens than this model's tokenizer.")
    return metadata


def _ids(tokenizer: Any) -> Any:
    return tokenizer(_SAMPLE, add_special_tokens=False)["input_ids"]


def _name_split(tokenizer: Any, takes_whole_words: bool) -> str:
    def words(splitter: Any) -> list[str]:
        return [word for word, _ in splitter.pre_tokenize_str(_SAMPLE)] if splitter else []

    own = words(tokenizer.backend_tokenizer.pre_tokenizer)
    alike = [names for names, (rules, _) in _SPLITS.items() if words(_splitter(rules)) == own]
    if not alike:
        raise DataError("llama.cpp would cut text into other words than this model's tokenizer.")
    return max(alike, key=lambda names: _SPLITS[names][1] == takes_whole_words).split()[0]


def _splitter(rules: tuple[str, ...]) -> Any:
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    splits = [pre_tokenizers.Split(Regex(rule), "isolated") for rule in rules]
    return pre_tokenizers.Sequence([*splits, to_bytes])


def _build(metadata: dict[str, Any]) -> Any:
    own = {key.removeprefix(_KEY): value for key, value in metadata.items()}
    texts, vocabulary = [token.decode(errors="replace") for token in own["tokens"]], {}
    for at, text in enumerate(texts):
        vocabulary[text if text not in vocabulary else f"[PAD{at}]"] = at
    kinds = own.get("token_type") or [TokenType.NORMAL] * len(texts)
    if own["model"] not in ("gpt2", "llama"):
        raise LookupError(f"its kind is {own['model']!r}")
    core = (_by_bytes if own["model"] == "gpt2" else _by_pieces)(own, vocabulary)

    swallows = bool(_PHI_3.search(own.get("general.name", "")))
    added = []
    for text, kind in zip(vocabulary, kinds, strict=False):
        is_special = kind in (TokenType.CONTROL, TokenType.UNKNOWN) or text in TURN_ENDS
        if is_special or kind == TokenType.USER_DEFINED:
            strips = swallows and text not in ("<unk>", "<s>", "<|endoftext|>")
            added.append(AddedToken(text, special=is_special, normalized=False, rstrip=strips))
    core.add_tokens(added)
    ids = {role: own.get(f"{stored}_token_id", -1) for role, stored in _ROLES.items()}
    roles = {f"{role}_token": texts[at] for role, at in ids.items() if at in range(len(texts))}
    adds_start = own["model"] == "llama" or own.get("pre", "").startswith(("llama", "tekken"))
    if own.get("add_bos_token", adds_start) and (start := roles.get("bos_token")):
        core.post_processor = tokenizers.processors.TemplateProcessing(
            single=["start", "$A"],
            special_tokens=[{"id": "start", "ids": [ids["bos"]], "tokens": [start]}],
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=own.get("tokenizer.chat_template"), **roles
    )


def _by_bytes(own: dict[str, Any], vocabulary: dict[str, int]) -> Any:
    name = own.get("pre", "default")
    if not (split := next((s for names, s in _SPLITS.items() if name in names.split()), None)):
        raise LookupError(f"it cuts text as {name!r} does, which snugfit does not know")
    pairs = (merge.decode(errors="replace").split(" ", 1) for merge in own["merges"])
    merges = [
        (a, b) for a, b in pairs if a in vocabulary and b in vocabulary and a + b in vocabulary
    ]
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, ignore_merges=split[1]))
    core.pre_tokenizer, core.decoder = _splitter(split[0]), decoders.ByteLevel()
    return core


def _by_pieces(own: dict[str, Any], vocabulary: dict[str, int]) -> Any:
    """SentencePiece joins any two pieces that make a token, and the best score goes first."""
    scores = own.get("scores") or [0] * len(vocabulary)
    merges = [
        (text[:cut], text[cut:])
        for text in sorted(vocabulary, key=lambda text: -scores[vocabulary[text]])
        for cut in range(len(text) - 1, 0, -1)
        if text[:cut] in vocabulary and text[cut:] in vocabulary
    ]
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
    prefixes = int(own.get("add_space_prefix", True))
    writing: list[Any] = [normalizers.Prepend(_SPACE)] * prefixes
    core.normalizer = normalizers.Sequence([*writing, normalizers.Replace(" ", _SPACE)])
    reading = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence([*reading, decoders.Strip(" ", prefixes, 0)])
    return core
