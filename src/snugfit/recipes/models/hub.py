"""A model's files on this machine. Those of a name on the hub are fetched into the hub's cache.

transformers takes a file that it fails to fetch for one that the model lacks. So the files are
fetched here first, where the two are told apart.
"""

import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

from snugfit.errors import DataError
from snugfit.recipes.cards import CARD_FILE, SEEN_FILE

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"

_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")  # of a model that has been split

# Without one of these, a model would load all the same, and behave differently.
_SMALL_FILES = (
    *(CONFIG, ADAPTER_CONFIG, "generation_config.json", "preprocessor_config.json"),
    *("tokenizer_config.json", "tokenizer.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "vocab.txt", "vocab.json", "merges.txt", CARD_FILE, SEEN_FILE),
)


def model_in(name: str) -> str:
    """The `--out` of a run stands for its model."""
    is_run = Path(name, "model").is_dir() and not Path(name, CONFIG).exists()
    return str(Path(name, "model")) if is_run else name


def locate(name: str) -> Path:
    """The folder that has all of the model but perhaps its weights, or its GGUF file."""
    return gguf_file(name) or (Path(name) if Path(name).is_dir() else _fetch_small_files(name))


def gguf_file(name: str) -> Path | None:
    """For a file, a folder that has only one such model, or `owner/model/file.gguf` on the hub."""
    path = Path(name)
    if path.is_dir():
        if (path / CONFIG).exists() or (path / ADAPTER_CONFIG).exists():
            return None
        files = [
            file for file in sorted(path.glob("*.gguf")) if _first_part(file.name) == file.name
        ]
        if files[1:]:
            raise DataError(f"{name} has {len(files)} GGUF files. Name one, such as {files[0]}.")
        return next(iter(files), None)
    if path.is_file():
        with path.open("rb") as file:  # Ollama's files have no suffix
            return path if path.suffix.lower() == ".gguf" or file.read(4) == b"GGUF" else None
    return _fetch_gguf(name) if path.suffix.lower() == ".gguf" else None


def fetch(name: str, file: str) -> Path | None:
    """None if the model has no such file."""
    folder = locate(name)
    if (folder / file).exists():
        return folder / file
    return None if Path(name).is_dir() else _download(name, file, folder.name)


def first_offered(name: str, files: Sequence[str]) -> str | None:
    """The first of these that the model has. It downloads none."""
    folder = locate(name)
    for file in files:
        if (folder / file).exists():
            return file
    if Path(name).is_dir():
        return None
    return next((file for file in files if _download(name, file, folder.name, dry_run=True)), None)


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """It, and what led to it."""
    met: list[BaseException] = []
    while error is not None and error not in met:
        met.append(error)
        yield error
        error = error.__cause__ or error.__context__


def _first_part(file: str) -> str:
    return _PART.sub(r"-00001-of-\1.gguf", file)


@functools.cache
def _fetch_gguf(name: str) -> Path:
    parts = name.split("/", 2)
    if len(parts) < 3 or parts[0] in ("", ".", "..", "~") or Path(parts[0]).is_dir():
        raise DataError(f"The model file {name} does not exist.")
    model, file = "/".join(parts[:2]), parts[2]
    count = int(part[1]) if (part := _PART.search(file)) else 1
    files = [_PART.sub(rf"-{number + 1:05}-of-\1.gguf", file) for number in range(count or 1)]
    paths = [_download(model, file) for file in files]
    if not (paths[0] and all(paths)):
        raise DataError(f"{name} is not a file, and the model hub has no {file} in {model}.")
    return paths[0]


@functools.cache
def _fetch_small_files(name: str) -> Path:
    is_adapter = isinstance(try_to_load_from_cache(name, ADAPTER_CONFIG), str)
    config = (None if is_adapter else _download(name, CONFIG)) or _download(name, ADAPTER_CONFIG)
    if not config:
        raise DataError(
            f"{name} is not a folder, and the model hub has no {CONFIG} by that name. Check the "
            "name, and that it is a model for transformers."
        )
    folder = config.parent  # which is named for its commit
    try:
        for file in _SMALL_FILES:
            _download(name, file, folder.name)
    except errors.LocalEntryNotFoundError:
        # Weights come last, so a cache that has them serves without the hub.
        if not any(path.suffix in (".safetensors", ".bin") for path in folder.iterdir()):
            raise
    return folder


def _download(
    name: str, file: str, commit: str | None = None, *, dry_run: bool = False
) -> Path | None:
    """None if the hub has no such file."""
    cached = commit and try_to_load_from_cache(name, file, revision=commit)
    if cached is not None:  # a path, or the mark of a file that is known to be absent
        return Path(cached) if isinstance(cached, str) else None
    try:
        if dry_run:
            return Path(hf_hub_download(name, file, revision=commit, dry_run=True).local_path)
        return Path(hf_hub_download(name, file, revision=commit))
    except OSError as error:
        if any(map(_is_absent_file, causes(error))):
            return None
        raise


def _is_absent_file(error: BaseException) -> bool:
    """A mirror's 404 does not say what is missing, and the client takes it for an outage."""
    if isinstance(error, errors.RepositoryNotFoundError):
        return False
    return isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 404
