"""`snugfit generate`."""

import dataclasses
import json
import math
from typing import Annotated

from typer import Option

from snugfit.cli import options
from snugfit.cli.hosting import hosting
from snugfit.cli.output import JsonFlag, prepare_recipes, reporting_problems
from snugfit.data.tasks import Task
from snugfit.errors import OptionError
from snugfit.system.terminal import printable


@options.grouped
def generate(
    model: options.ModelOptions,
    prompt: Annotated[str, Option(metavar="TEXT", help="What to answer, or to continue.")],
    budget: options.BudgetOptions,
    system: Annotated[str | None, Option(metavar="TEXT", help="A chat's system message.")] = None,
    chat: Annotated[
        bool | None,
        Option("--chat/--raw", help="Use the chat template. [default: as it was trained]"),
    ] = None,
    max_new_tokens: Annotated[int, Option(min=1, metavar="N", help="The longest answer.")] = 128,
    temperature: Annotated[float, Option(metavar="X", help="0 takes the likeliest token.")] = 0,
    seed: options.Seed = 0,
    as_json: JsonFlag = False,
) -> None:
    """Answer a prompt with a language model or its adapter, under a memory budget.

    \b
    Example:
      snugfit generate --model run --prompt "Where is my card?" --memory 900MiB
    """

    def hear(text: str) -> None:
        if not as_json:
            print("\t".join(map(printable, text.split("\t"))), end="", flush=True)

    with reporting_problems(as_json):
        if not 0 <= temperature < math.inf:
            raise OptionError(f"--temperature must be 0 or more, not {temperature}.")
        prepare_recipes()
        with hosting(budget) as (runtime, host):
            from snugfit.recipes import generating, using
            from snugfit.recipes.models.language import LanguageModel

            trained = using.load_trained(model.source, host, Task.LANGUAGE)
            assert isinstance(trained, LanguageModel)
            request = generating.Request(
                prompt=prompt,
                system=system,
                is_chat=chat,
                max_new_tokens=max_new_tokens,
                temperature=temperature,
                seed=seed,
            )
            answer = generating.generate(trained, request, host, hear)
    print(json.dumps(dataclasses.asdict(runtime.stats()) | vars(answer)) if as_json else "")
