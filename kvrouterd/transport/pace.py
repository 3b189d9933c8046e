"""How much of a bulk transfer is done at a time."""

import asyncio

_HURRY_S = 0.5


class Pace:
    """How long the workers may keep the event loop. Short turns cost a bulk transfer over TCP some speed."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._is_hurried = False
        self._relax()

    def hurry(self) -> None:
        """Keeps the turns short for a while, because small requests are about."""
        if not self._is_hurried:
            self._is_hurried, self.progress_steps = True, 1
            self.message_bytes = self.tcp_window_bytes = 2 << 20
            self._loop.call_later(_HURRY_S, self._relax)

    def _relax(self) -> None:
        self._is_hurried, self.progress_steps = False, 16
        # Unless one page is larger. A link is known to be alive only by the messages that it completes.
        self.message_bytes = 4 << 20
        # Over TCP, one progress call sends all that has been posted, for as long as the peer keeps up.
        # The links of a worker that are sending share this.
        self.tcp_window_bytes = 16 << 20
