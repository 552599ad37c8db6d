"""The message and exit status of an error."""

from megatron_lite.runtime.errors import RunFailure, UserError, describe_os_error, printable

SYSTEM_FAULT, BAD_INPUT, INTERRUPTED = 1, 2, 130

# These are shown without a traceback. Anything else is a fault of ours.
EXPECTED_ERRORS = (UserError, RunFailure, OSError, UnicodeEncodeError, KeyboardInterrupt)
_WRONG_PATH = (
    FileNotFoundError,
    FileExistsError,
    IsADirectoryError,
    NotADirectoryError,
    PermissionError,
    UnicodeEncodeError,
)


def message_of(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    if isinstance(error, UnicodeEncodeError):  # Some libraries take only paths that are UTF-8.
        text = error.object[max(error.start - 200, 0) : error.end + 50]
        message = f"{text} cannot be written as {error.encoding}. If it is a name, change it."
    else:
        message = describe_os_error(error) if isinstance(error, OSError) else str(error)
    return printable(message, keep="\n\t")


def status_of(error: BaseException) -> int:
    if isinstance(error, KeyboardInterrupt):
        return INTERRUPTED
    return BAD_INPUT if isinstance(error, (UserError, *_WRONG_PATH)) else SYSTEM_FAULT
