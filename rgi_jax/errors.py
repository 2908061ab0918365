"""The one exception that stands for a user's mistake rather than a bug."""


class InputError(ValueError):
    """Input that cannot be used. The message is one line that names the cause and the remedy."""
