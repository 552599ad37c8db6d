"""Uploading an exported folder to the Hugging Face hub."""

import logging
from pathlib import Path
from shlex import quote

from megatron_lite.config.export import ExportConfig
from megatron_lite.runtime.errors import UserError

logger = logging.getLogger(__name__)

# Left by an earlier upload, each of these would be loaded in place of what this one brings.
_SUPERSEDED = [
    *("model*.safetensors*", "pytorch_model*.bin*", "adapter_model.*", "adapter_config.json"),
    *("config.json", "generation_config.json", "chat_template.jinja", "tokenizer.model"),
    *("added_tokens.json", "special_tokens_map.json"),
]


def check_publishable(export: ExportConfig) -> None:
    """Everything that can be known without the network, so before hours of training."""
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
    if huggingface_hub.is_offline_mode():
        raise UserError("--push-to-hub cannot upload while HF_HUB_OFFLINE is set. Unset it.")
    if not huggingface_hub.get_token():
        raise UserError(
            "--push-to-hub needs a Hugging Face token that may write. Set HF_TOKEN, or run "
            "`hf auth login`."
        )


def publish(folder: Path, export: ExportConfig) -> None:
    if export.push_to_hub is None:
        return
    from huggingface_hub import HfApi

    api = HfApi()
    try:
        url = api.create_repo(export.push_to_hub, private=not export.public, exist_ok=True)
        private = api.model_info(url.repo_id).private
        if private or export.public:
            api.upload_folder(
                repo_id=url.repo_id,
                folder_path=folder,
                commit_message="Upload with megatron_lite",
                delete_patterns=_SUPERSEDED,
            )
    except Exception as error:  # The client passes on the errors of several libraries.
        reason = " ".join(str(error).split()) or type(error).__name__
        retry = f"hf upload {export.push_to_hub} {quote(str(folder))} ."
        raise UserError(
            f"The upload to {export.push_to_hub} failed: {reason}\nThe model is whole in {folder}. "
            f"To try again, run: {retry if export.public else retry + ' --private'}"
        ) from None
    if not (private or export.public):
        raise UserError(
            f"Nothing was uploaded: {url.repo_id} is public, and --public was not given. Pass "
            f"that, or name another repository. The model is whole in {folder}."
        )
    if private and export.public:
        logger.warning("%s was private and stays so. Its settings page can change that.", url)
    logger.info("Published %s (%s).", url, "private" if private else "public")
