"""An exception type for each error kind. Each also derives from the matching built-in exception."""


class Error(Exception):
    """Any failure that embersync reports."""


class InvalidError(Error, ValueError):
    """An invalid argument, setting or input file."""


class OutOfRangeError(Error, IndexError):
    """An id outside a ranged table."""


class NotFiniteError(Error, ValueError):
    """A value that is infinite or not a number."""


class FullError(Error, MemoryError):
    """A memory limit, quota or other documented limit was exceeded."""


class MismatchError(Error, ValueError):
    """Members of a job, or a job and a checkpoint, have different settings."""


class CorruptError(Error, ValueError):
    """A message or a file is corrupt, or has an incompatible version."""


class DeniedError(Error, PermissionError):
    """A peer failed authentication, or a reader tried to write."""


class PeerLostError(Error, ConnectionError):
    """A peer exited, stopped responding or failed, or its link was closed."""


class TimedOutError(Error, TimeoutError):
    """A wait for live peers timed out."""


class ClosedError(Error, RuntimeError):
    """The job has ended, was interrupted, or belongs to another process."""


class IoError(Error, OSError):
    """An operating system or device call failed."""


_ERROR_TYPES: dict[str, type[Error]] = {
    "Invalid": InvalidError,
    "OutOfRange": OutOfRangeError,
    "NotFinite": NotFiniteError,
    "Full": FullError,
    "Mismatch": MismatchError,
    "Corrupt": CorruptError,
    "Incompatible": CorruptError,
    "Denied": DeniedError,
    "PeerLost": PeerLostError,
    "TimedOut": TimedOutError,
    "Closed": ClosedError,
    "Interrupted": ClosedError,
    "Io": IoError,
}


def create_error(kind: str, message: str) -> Error:
    """Returns the exception for the Rust `ErrorKind` named `kind`, with `message`."""
    return _ERROR_TYPES.get(kind, Error)(message)
