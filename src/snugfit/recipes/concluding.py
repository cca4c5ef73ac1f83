"""After training: the test score, and a language model's answers before and after."""

import dataclasses
import gc
import time
from typing import Any

import numpy as np

from snugfit.data.records import Dataset
from snugfit.data.seen import Seen
from snugfit.data.tasks import Task
from snugfit.recipes.evaluating import score_apart
from snugfit.recipes.host import Host
from snugfit.recipes.job import Job, Observer, Result
from snugfit.recipes.models.base import Model
from snugfit.recipes.using import load_trained
from snugfit.report.records import Sample
from snugfit.weights.precision import Precision

_SAMPLES, _MAX_ANSWER_TOKENS, _MAX_PROMPT_CHARACTERS = 3, 48, 400

# Each new token reads all of the weights. So the answers before, and those after, get this long, or
# this share of the training's time.
_ANSWER_SECONDS, _ANSWER_SHARE = 10, 0.02


def conclude(
    job: Job,
    dataset: Dataset,
    seen: Seen,
    model: Model | None,
    result: Result,
    host: Host,
    observer: Observer,
) -> Result:
    """`model` is the one that was kept, if it is at hand."""
    observer.begin("testing")
    model = model or load_trained(dataclasses.replace(job.model, name=result.model_dir), host)
    items: Any = model.index(dataset.test or dataset.validation)
    if dataset.test:
        observer.say(f"Testing the model of step {result.best_step}.")
        batch_size = min(job.batch_size or model.forward_batch_size, model.forward_batch_size)
        scores = score_apart(model, seen, dataset.test, items, batch_size, host)
        result = dataclasses.replace(result, test_split=scores)
    if dataset.task is not Task.LANGUAGE:
        return result
    from snugfit.recipes.generating import continue_each

    observer.begin("answering held-out examples for the report")
    shortest = np.argsort(items.tokens, kind="stable")[: -(-len(items) // 2)]
    chosen = shortest[:: -(-len(shortest) // _SAMPLES)].tolist()
    prompts, wanted = zip(*map(items.prompt_and_answer, chosen), strict=True)
    seconds, tokenizer = max(_ANSWER_SECONDS, _ANSWER_SHARE * result.train_seconds), model.processor

    def answers(network: Any) -> list[str]:
        deadline = time.monotonic() + seconds
        return continue_each(network, tokenizer, prompts, host, _MAX_ANSWER_TOKENS, deadline)

    after = answers(model.network.eval())
    if model.has_adapter and model.fresh_keys:
        with model.network.disable_adapter():
            before = answers(model.network)
    else:
        del model
        gc.collect()
        before = answers(_first_network(job, result, host))
    asked = (tokenizer.decode(ids, skip_special_tokens=True) for ids in prompts)
    texts = tokenizer.batch_decode(list(wanted), skip_special_tokens=True)
    samples = map(Sample, map(_ending, asked), texts, before, after)
    return dataclasses.replace(result, samples=tuple(samples))


def _first_network(job: Job, result: Result, host: Host) -> Any:
    from snugfit.recipes.models.frozen import load_language_model

    precision = host.precision(result.precision or Precision.FLOAT32)
    return load_language_model(job.model, precision).to(host.device).eval()


def _ending(text: str) -> str:
    return text if len(text) <= _MAX_PROMPT_CHARACTERS else f"…{text[-_MAX_PROMPT_CHARACTERS:]}"
