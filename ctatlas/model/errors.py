"""The error for input that CTAtlas refuses."""


class InputError(ValueError):
    """Input was refused. The message names the file, the cause and the remedy."""
