class StartupError(Exception):
    """A daemon cannot start. The message is one line for the operator, and names the cause."""


class SettingsError(StartupError):
    """What the operator asked for is not valid, whatever the machine."""
