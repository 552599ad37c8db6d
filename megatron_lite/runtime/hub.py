"""Files from the Hugging Face hub, and the messages for a refused download."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from megatron_lite.runtime.errors import UserError

_COMMITS: ContextVar[dict[str, str]] = ContextVar("commits")


@contextmanager
def pinning_commits() -> Iterator[None]:
    """Within it a model stays at the commit in `pinned_commits`, or else at the first found."""
    token = _COMMITS.set({})
    try:
        yield
    finally:
        _COMMITS.reset(token)


def pinned_commits() -> dict[str, str]:
    return _COMMITS.get({})


def optional_file(location: str, name: str, revision: str | None = None) -> Path | None:
    """None if the repository has no such file. In offline mode the cache stands for it."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    try:
        return Path(hub.hf_hub_download(location, name, revision=revision))
    except errors.LocalEntryNotFoundError as error:
        cause = error.__cause__
        if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404:
            return None  # A mirror's answer, which lacks the header that the client looks for.
        # The cache also remembers what the hub said to be absent.
        if hub.is_offline_mode() or hub.try_to_load_from_cache(location, name, revision=revision):
            return None
        raise UserError(
            f"the hub is out of reach, and the cache lacks {name}; try again, or set "
            "HF_HUB_OFFLINE=1 if the cache holds the whole repository"
        ) from None
    except errors.EntryNotFoundError:
        return None


def refuse_if_gated(location: str, error: BaseException) -> None:
    """Also finds the client's error behind one that transformers or datasets put around it."""
    from huggingface_hub.errors import GatedRepoError

    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, GatedRepoError):
            raise UserError(
                f"{location} is gated. Ask for access on its page on the Hugging Face hub. Once "
                "that is granted, run `hf auth login` with the same account, or set HF_TOKEN."
            ) from None
        cause = cause.__cause__ or cause.__context__
