"""`snugfit generate` and `snugfit chat`."""

import contextlib
import dataclasses
import json
import math
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from typer import Option

from snugfit.cli import options
from snugfit.cli.hosting import hosting
from snugfit.cli.output import JsonFlag, prepare_recipes, reporting_problems, say
from snugfit.cli.pulse import pulse
from snugfit.data.tasks import Task
from snugfit.errors import OptionError
from snugfit.system.terminal import printable
from snugfit.weights.precision import Precision

if TYPE_CHECKING:
    from snugfit.recipes.generating import Answer, Conversation
    from snugfit.runtime import Runtime

_MaxNewTokens = Annotated[int, Option(min=1, metavar="N", help="The longest answer.")]


@dataclasses.dataclass(frozen=True)
class _Sampling:
    system: Annotated[str | None, Option(metavar="TEXT", help="A chat's system message.")] = None
    temperature: Annotated[float, Option(metavar="X", help="0 takes the likeliest token.")] = 0
    seed: options.Seed = 0
    precision: options.Products = Precision.AUTO


@options.grouped
def generate(
    model: options.ModelOptions,
    prompt: Annotated[str, Option(metavar="TEXT", help="What to answer, or to continue.")],
    budget: options.BudgetOptions,
    sampling: _Sampling,
    chat: Annotated[
        bool | None,
        Option("--chat/--raw", help="Use the chat template. [default: as it was trained]"),
    ] = None,
    max_new_tokens: _MaxNewTokens = 128,
    as_json: JsonFlag = False,
) -> None:
    """Answer a prompt with a language model or its adapter, under a memory budget.

    \b
    Example:
      snugfit generate --model run --prompt "Where is my card?" --memory 900MiB
    """
    with (
        reporting_problems(as_json),
        _conversing(model, budget, sampling, chat, max_new_tokens) as (runtime, conversation),
    ):
        answer = _answer(conversation, prompt, streams=not as_json)
    if as_json:
        print(json.dumps(dataclasses.asdict(runtime.stats()) | vars(answer)))


@options.grouped
def chat(
    model: options.ModelOptions,
    budget: options.BudgetOptions,
    sampling: _Sampling,
    max_new_tokens: _MaxNewTokens = 512,
    as_json: JsonFlag = False,
) -> None:
    """Talk with a language model or its adapter, under a memory budget.

    Each line of input is a message. /clear starts a new conversation, and /bye or Ctrl-D ends.
    Ctrl-C drops the answer that is under way.

    \b
    Example:
      snugfit chat --model run --memory 900MiB
    """
    answers = []
    with (
        reporting_problems(as_json),
        _conversing(model, budget, sampling, True, max_new_tokens) as (runtime, conversation),
    ):
        for message in _messages():
            if message == "/clear":
                conversation.turns.clear()
                continue
            try:
                answers.append(vars(_answer(conversation, message, streams=not as_json)))
            except (KeyboardInterrupt, OptionError) as error:
                if not sys.stdin.isatty():
                    raise
                say(f"error: {error}" if isinstance(error, OptionError) else "")
    if as_json:
        print(json.dumps(dataclasses.asdict(runtime.stats()) | {"answers": answers}))


@contextlib.contextmanager
def _conversing(
    model: options.ModelOptions,
    budget: options.BudgetOptions,
    sampling: _Sampling,
    is_chat: bool | None,
    max_new_tokens: int,
) -> Iterator[tuple["Runtime", "Conversation"]]:
    if not 0 <= sampling.temperature < math.inf:
        raise OptionError(f"--temperature must be 0 or more, not {sampling.temperature}.")
    prepare_recipes()
    with hosting(budget, spares_drive=True) as (runtime, host):
        from snugfit.recipes import generating, using
        from snugfit.recipes.models.language import LanguageModel

        pulse.begin("loading the model")
        trained = using.load_trained(
            model.source, host, Task.LANGUAGE, precision=sampling.precision
        )
        assert isinstance(trained, LanguageModel)
        request = generating.Request(
            system=sampling.system,
            is_chat=is_chat,
            max_new_tokens=max_new_tokens,
            temperature=sampling.temperature,
            seed=sampling.seed,
        )
        yield runtime, generating.Conversation(trained, request, host)


def _answer(conversation: "Conversation", prompt: str, *, streams: bool) -> "Answer":
    def hear(text: str) -> None:
        if streams and text:
            pulse.begin("" if sys.stdout.isatty() else "answering")  # it would break into the line
            print("\t".join(map(printable, text.split("\t"))), end="", flush=True)

    pulse.begin("answering")
    answer = conversation.answer(prompt, hear)
    print(end="\n" * streams, flush=True)
    return answer


def _messages() -> Iterator[str]:
    while True:
        pulse.begin("")
        if sys.stdin.isatty():
            print(">>> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.buffer.readline().decode(sys.stdin.encoding, errors="replace")
        if not line or line.strip() == "/bye":
            return
        if line.strip():
            yield line.strip()
