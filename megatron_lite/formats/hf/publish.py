"""Uploading an exported folder to the Hugging Face hub."""

import logging
import shlex
from pathlib import Path

from megatron_lite.config.sections.export import ExportConfig
from megatron_lite.formats.hf.local_paths import without_local_paths
from megatron_lite.formats.output_record import (
    EXPORT_FOLDER,
    SETTINGS_FILES,
    WEIGHT_FILES,
    files_in,
    read_record,
)
from megatron_lite.runtime.errors import UserError, listed
from megatron_lite.runtime.launch import detect_launch

logger = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 20
_NEEDS_TOKEN = (
    "--push-to-hub needs a Hugging Face token that may write. Set HF_TOKEN, or run `hf auth login`."
)


def check_publishable(export: ExportConfig) -> None:
    """Everything that can be known before the work. Of a job's ranks, the first asks the hub."""
    if export.push_to_hub is None:
        if export.public:
            raise UserError("--public needs --push-to-hub REPO.")
        return
    import huggingface_hub
    from huggingface_hub.utils import validate_repo_id

    if export.export_hf is False:
        raise UserError("--push-to-hub uploads the export, which --no-export-hf turns off.")
    try:
        validate_repo_id(export.push_to_hub)
    except ValueError:
        raise UserError(
            "--push-to-hub needs a repository name such as you/my-model, "
            f"not {export.push_to_hub!r}."
        ) from None
    if detect_launch().rank > 0:
        return
    if huggingface_hub.is_offline_mode():
        raise UserError("--push-to-hub cannot upload while HF_HUB_OFFLINE is set. Unset it.")
    if not huggingface_hub.get_token():
        raise UserError(_NEEDS_TOKEN)
    _ask_the_hub(export.push_to_hub, export.public)


def _ask_the_hub(name: str, public: bool) -> None:
    from huggingface_hub import HfApi
    from huggingface_hub.errors import RepositoryNotFoundError

    api = HfApi()
    try:
        repository = name if "/" in name else f"{_account_that_writes()}/{name}"
        try:
            private = api.model_info(repository, timeout=_TIMEOUT_SECONDS).private
        except RepositoryNotFoundError:
            private = True
        _refuse_unasked_public(repository, private, public)
        if "/" in name:
            _account_that_writes()
    except UserError:
        raise
    except Exception as error:  # The client passes on the errors of several libraries.
        if getattr(getattr(error, "response", None), "status_code", None) == 401:
            raise UserError(f"The hub does not accept the token. {_NEEDS_TOKEN}") from None
        # An outage must not stop a requeued job, and the upload makes the same check.
        logger.warning(
            "The hub cannot be asked about %s now (%s). It is asked again before the upload.",
            *(name, _reason(error)),
        )


def _account_that_writes() -> str:
    from huggingface_hub import HfApi

    account = HfApi().whoami()
    if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise UserError(f"The token may only read. {_NEEDS_TOKEN}")
    return account["name"]


def _refuse_unasked_public(repository: str, private: bool | None, public: bool) -> None:
    if not (private or public):
        raise UserError(
            f"{repository} is public, and --public was not given. Pass that, or name another "
            "repository."
        )


def publish(folder: Path, export: ExportConfig) -> None:
    if export.push_to_hub is None:
        return
    files = _exported_files(folder)
    try:
        _upload(files, export.push_to_hub, export.public)
    except Exception as error:
        retry = ["megatron-lite", "publish", "--input", str(folder)]
        retry += ["--push-to-hub", export.push_to_hub, *["--public"] * export.public]
        raise UserError(
            f"The upload to {export.push_to_hub} failed: {_reason(error)}\nThe model is complete "
            f"in {folder}. To try again, run: {shlex.join(retry)}"
        ) from None


def _exported_files(folder: Path) -> dict[str, bytes | Path]:
    """Notes and whatever else has been put in the folder stay at home."""
    record = read_record(folder)
    if record is None and read_record(export := folder / EXPORT_FOLDER):
        raise UserError(
            f"{folder} is a run's folder. To publish its export, pass --input {export}."
        )
    if record is None or record.format != "hf":
        raise UserError(
            f"{folder} is no Hugging Face folder that megatron_lite wrote. Make one with "
            "`megatron-lite convert --to hf`."
        )
    present = files_in(folder)
    if missing := sorted(record.files.keys() - set(present)):
        raise UserError(f"{folder} lacks {listed(missing)}. Convert the model again.")
    files = {}
    for name in record.files:
        try:
            files[name] = without_local_paths(folder / name)
        except ValueError as error:
            raise UserError(f"{folder / name} cannot be read ({error}). Mend it.") from None
    if others := sorted({name.split("/")[0] for name in present if name not in files}):
        logger.info("No part of the export, and so not uploaded: %s.", listed(others))
    return files


def _upload(files: dict[str, bytes | Path], name: str, public: bool) -> None:
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    api = HfApi()
    url = api.create_repo(name, private=not public, exist_ok=True)
    remote = api.model_info(url.repo_id)
    _refuse_unasked_public(url.repo_id, remote.private, public)
    # Left by an earlier upload, each of these would be loaded in place of what this one brings.
    superseded = [
        CommitOperationDelete(path)
        for path in (file.rfilename for file in remote.siblings or [])
        if path not in files and (WEIGHT_FILES.fullmatch(path) or path in SETTINGS_FILES)
    ]
    added = [CommitOperationAdd(path, content) for path, content in files.items()]
    api.create_commit(
        url.repo_id, [*superseded, *added], commit_message="Upload with megatron_lite"
    )
    if remote.private and public:
        logger.warning("%s was private and stays so. Its settings page can change that.", url)
    logger.info("Published %s (%s).", url, "private" if remote.private else "public")
    if isinstance(files.get("adapter_config.json"), bytes):
        logger.info("The path of the adapter's base was left out of the uploaded configuration.")


def _reason(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__
