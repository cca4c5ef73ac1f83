"""Why a model could not be loaded, told from the errors that its libraries have raised."""

import contextlib
import errno
import json
import textwrap
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import constants, errors

from snugfit.errors import DataError, SnugfitError, StorageError
from snugfit.recipes.job import Source
from snugfit.recipes.models import hub

_MAX_REASON_CHARACTERS = 500
_DRIVE_ERRORS = (
    *(errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO),
    *(errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.EEXIST),
)
_TRY_AGAIN = "Run the same command again, or give --model a folder that has the model."


@contextlib.contextmanager
def explaining(source: Source, role: str) -> Iterator[None]:
    """`role` is such as "an image classifier"."""
    name = source.name
    if name.startswith((".", "/", "~")) and not Path(name).exists():
        kind = "file" if name.lower().endswith(".gguf") else "folder"
        raise DataError(f"The model {kind} {name} does not exist.")
    try:
        if Path(name).is_file() and not hub.gguf_file(name):
            raise DataError(
                f"{name} is a file, and no GGUF. Give the folder that has the model's config.json."
            )
        yield
    except (SnugfitError, MemoryError):
        raise
    except Exception as error:  # the parsers and the HTTP client share no narrower base
        causes = list(hub.causes(error))
        if own := next((cause for cause in causes if isinstance(cause, SnugfitError)), None):
            raise own from None
        fetching = None if Path(name).exists() else _fetching_failure(name, causes)
        raise fetching or DataError(_loading_failure(source, role, causes)) from error


def _fetching_failure(name: str, causes: list[BaseException]) -> SnugfitError | None:
    """The deepest cause that is understood is the one to name."""
    for cause in reversed(causes):
        if _is_drive_error(cause):
            return StorageError(
                f"{name} cannot be kept in the hub's cache, {constants.HF_HUB_CACHE}: "
                f"{getattr(cause, 'strerror', None) or _brief(cause)}. Make room there, or set "
                "HF_HOME to a folder that can be written."
            )
        if reason := _hub_failure(name, cause):
            return DataError(reason)
    return None


def _is_drive_error(error: BaseException) -> bool:
    """The hub's Xet client is in Rust, and gives the number only in its text."""
    is_full = f"(os error {errno.ENOSPC})" in str(error)
    is_socket = any(map(_is_connection_error, hub.causes(error)))
    return is_full or (
        isinstance(error, OSError) and error.errno in _DRIVE_ERRORS and not is_socket
    )


def _is_connection_error(error: BaseException) -> bool:
    """The hub's client has changed its HTTP library between versions, but not these names."""
    kinds = {kind.__name__ for kind in type(error).__mro__}
    is_short = isinstance(error, OSError) and "Consistency check failed" in str(error)
    return is_short or bool(kinds & {"TransportError", "DecodingError", "XetDownloadError"})


def _hub_failure(name: str, error: BaseException) -> str | None:
    hub_at = f"the model hub at {constants.ENDPOINT}"
    if isinstance(error, errors.HFValidationError):
        return f"{name} is neither a folder nor a name that the model hub could have."
    if isinstance(error, errors.OfflineModeIsEnabled):
        return (
            f"{name} is not all in the hub's cache, and offline mode forbids fetching it. Unset "
            "HF_HUB_OFFLINE, or give --model a folder that has the model."
        )
    if isinstance(error, errors.GatedRepoError):
        return (
            f"{name} is gated. Accept its terms at {constants.ENDPOINT}/{name}, and log in with "
            "`hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            f"{name} is not a folder, and {hub_at} has no such model. Check the name. If it is "
            "private, log in with `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.HfHubHTTPError) and error.response.status_code != 404:
        status = error.response.status_code
        if status in (401, 403):
            return f"Access to {name} is refused by {hub_at} (HTTP {status}). Check HF_TOKEN."
        state = "limits the rate of requests" if status == 429 else "has failed"
        return f"{name} cannot be fetched, since {hub_at} {state} (HTTP {status}). Try again later."
    if isinstance(error, errors.FileMetadataError):
        return (
            f"{name} cannot be fetched, since what answers at {constants.ENDPOINT} is no model "
            "hub. Check HF_ENDPOINT, any proxy, and whether the network wants you to log in."
        )
    if _is_connection_error(error):
        return (
            f"{name} cannot be fetched, since the connection to {hub_at} failed "
            f"({_brief(error).partition('. ')[0].rstrip('.')}). {_TRY_AGAIN}"
        )
    return None


def _loading_failure(source: Source, role: str, causes: list[BaseException]) -> str:
    name, reason = source.name, str(causes[0]).strip()
    if "trust_remote_code" in reason and not source.trust_remote_code:
        return f"{name} needs to run code of its own. If you trust it, pass --trust-remote-code."
    for cause in causes:
        if isinstance(cause, json.JSONDecodeError) and (path := _file_with(name, cause.doc)):
            return (
                f"{path} is cut short or damaged: {cause}. Delete it, and fetch or copy it again."
            )
    if reason.startswith("Unrecognized configuration class"):
        return f"{name} cannot be loaded as {role}, since it is not one. Check --model and --task."
    return f"{name} cannot be loaded as {role}: {_brief(causes[0])}"


def _file_with(name: str, text: str) -> Path | None:
    """A JSON error has its file's text, but not its name."""
    size_bytes = len(text.encode(errors="replace"))
    paths = (path for path in hub.locate(name).glob("*.json") if path.is_file())
    return next((path for path in paths if path.stat().st_size == size_bytes), None)


def _brief(error: BaseException) -> str:
    first_paragraph = str(error).strip().partition("\n\n")[0] or type(error).__name__
    return textwrap.shorten(first_paragraph, _MAX_REASON_CHARACTERS, placeholder=" ...")
