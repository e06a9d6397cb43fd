"""Every error that fe_tuner raises, and how it quotes those of other libraries."""


class Error(Exception):
    """The base of all of fe_tuner's errors."""


class ArgumentError(Error, ValueError, TypeError):
    """An argument, an array or a workload file is not acceptable."""


class CacheMiss(Error):
    """No stored plan serves the request."""


class CacheError(Error):
    """An entry or a bundle cannot be read or written."""


class NoPlanError(Error):
    """None of cuDNN's plans for a graph works."""


class SetupError(Error):
    """There is no usable GPU, or the libraries are missing or broken."""


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
