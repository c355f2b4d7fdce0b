"""The one exception that becomes a message and exit code 2."""

from recipe_gen.urls import hide_credentials


class InputError(Exception):
    """Says what was found, what was expected, and what to do."""

    def __init__(self, message: object) -> None:
        # What was found is the user's own text, which may be a URL where none was expected.
        super().__init__(hide_credentials(str(message)))
