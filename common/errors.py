"""Errors that the user can fix, which end a command with one message and no traceback."""

import difflib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any


class UserError(Exception):
    """An error whose message names the cause and the fix."""


def run_command(main: Callable[[list[str]], object]) -> None:
    """Call `main` with the command-line arguments, and report a fixable error in one line."""
    try:
        main(sys.argv[1:])
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except Exception as error:
        if not is_network_error(error):
            raise
        sys.exit(f"error: a download was interrupted ({error}); check the network and run again")


def disable_interrupt_traceback() -> None:
    """Make Ctrl-C exit silently. A command calls this before its imports, which take seconds."""

    def handle_exception(cls: type[BaseException], error: BaseException, traceback: Any) -> None:
        if cls is not KeyboardInterrupt:
            sys.__excepthook__(cls, error, traceback)

    sys.excepthook = handle_exception


def iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error` and its chain of causes, since libraries wrap one exception in another."""
    while error:
        yield error
        error = error.__cause__ or error.__context__


def is_network_error(error: BaseException) -> bool:
    """Return whether `error` was caused by a connection that failed or closed early."""
    # By class name, because the HTTP library differs between versions of huggingface_hub.
    names = {cls.__name__ for cause in iter_causes(error) for cls in type(cause).__mro__}
    return bool(names & {"TransportError", "ConnectionError", "TimeoutError"})


def format_suggestion(name: str, choices: Iterable[str]) -> str:
    """Return a hint that names the entry of `choices` closest to the misspelled `name`."""
    matches = difflib.get_close_matches(name, list(choices), n=1, cutoff=0.5)
    return f"did you mean '{matches[0]}'?" if matches else "see --help"
