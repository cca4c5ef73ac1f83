"""Ollama's Modelfile. It has the model's chat template, in the language of Go's templates."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

from snugfit.data.records import Turn
from snugfit.recipes.models.templates import ChatError
from snugfit.recipes.models.tokens import add_end_tokens

_MARK = "\ufdd0"  # a noncharacter, which stands for each turn's content

_CHATS = ("user", "assistant", "user"), ("system", "user")


def write_modelfile(path: Path, file: str, model: Any) -> None:
    tokenizer = model.processor
    template = _template(model) if model.is_chat else "{{ .Prompt }}"
    add_end_tokens(model.network, tokenizer)
    ends = tokenizer.convert_ids_to_tokens(model.network.generation_config.eos_token_id or [])
    lines = [f"FROM ./{file}", f'TEMPLATE """{template}"""']
    lines += [f'PARAMETER stop "{end}"' for end in ends if end and not re.search(r'["\n]', end)]
    path.write_text("\n".join([*lines, ""]), encoding="utf-8")


def text_between_turns(model: Any) -> dict[tuple[str, str], str]:
    """By the roles on either side. The role is "" at a chat's start, and "answer" at its end."""
    chat, between = model.encoder.template, dict[tuple[str, str], str]()
    start = model.processor.decode(model.encoder.start)  # which llama.cpp adds itself
    for roles in _CHATS:
        with contextlib.suppress(ChatError):  # some templates refuse a system message
            text = chat.render([Turn(role, _MARK) for role in roles], prompting=True)
            if len(parts := text.removeprefix(start).split(_MARK)) == len(roles) + 1:
                pairs = zip(("", *roles), (*roles, "answer"), strict=True)
                between |= dict(zip(pairs, parts, strict=True))
    if ("", "user") in between:
        between.setdefault(("", "system"), between["", "user"])
        between.setdefault(("system", "user"), "\n\n")
    return between


def _template(model: Any) -> str:
    """A Jinja template is a program, so what it puts between turns is found by running it."""
    between = text_between_turns(model)
    ending = between.pop(("user", "answer"), "")
    cases = "".join(
        f'{{{{ if and (eq $last "{last}") (eq .Role "{role}") }}}}{_literal(text)}{{{{ end }}}}'
        for (last, role), text in between.items()
    )
    turn = cases + "{{ .Content }}{{ $last = .Role }}"
    return '{{ $last := "" }}{{ range .Messages }}' + turn + "{{ end }}" + _literal(ending)


def _literal(text: str) -> str:
    """Quoted, so that no text can end the template or act in it."""
    quoted = json.dumps(text.replace('"', _MARK), ensure_ascii=False).replace(_MARK, r"\x22")
    return f"{{{{ {quoted} }}}}"
