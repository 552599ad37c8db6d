"""What to tell a user whom the Hugging Face hub turned away."""

from megatron_lite.runtime.errors import UserError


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
