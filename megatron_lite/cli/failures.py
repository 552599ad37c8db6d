"""The message and exit status of an error."""

from megatron_lite.runtime.errors import RunFailure, UserError

SYSTEM_FAULT, BAD_INPUT, INTERRUPTED = 1, 2, 130

# These are shown without a traceback. Anything else is a fault of ours.
EXPECTED_ERRORS = (UserError, RunFailure, OSError, KeyboardInterrupt)
_WRONG_PATH = (
    FileNotFoundError,
    FileExistsError,
    IsADirectoryError,
    NotADirectoryError,
    PermissionError,
)


def message_of(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)


def status_of(error: BaseException) -> int:
    if isinstance(error, KeyboardInterrupt):
        return INTERRUPTED
    return BAD_INPUT if isinstance(error, (UserError, *_WRONG_PATH)) else SYSTEM_FAULT
