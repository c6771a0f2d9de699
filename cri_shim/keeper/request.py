"""A daemon's request in the keeper, until its final reply or its cancellation."""

lazy from collections.abc import Callable, Sequence

from cri_shim.keeper import protocol
from cri_shim.keeper.transport import MessageChannel


class KeeperRequest:
    """Sends any number of progress replies, and then one result or error."""

    def __init__(
        self,
        channel: MessageChannel,
        request_id: int,
        fds: list[int],
        active_requests: dict[int, KeeperRequest],
    ) -> None:
        """Add the request to `active_requests`, from which it removes itself when it finishes."""
        self.channel = channel
        self.request_id = request_id
        self.fds = fds
        """Closed when the handler returns, unless the handler removes them from this list."""
        self.on_cancel: Callable[[], None] | None = None
        self._active_requests = active_requests
        active_requests[request_id] = self

    @property
    def is_finished(self) -> bool:
        return self.request_id not in self._active_requests

    def send_progress(self, value: object, fds: Sequence[int] = ()) -> None:
        """Send `value` and `fds` in an intermediate reply, unless the request has finished."""
        if not self.is_finished:
            self.channel.send_message((self.request_id, protocol.REPLY_PROGRESS, value), fds)

    def send_result(self, value: object = None) -> None:
        """Finish the request with the result `value`."""
        self._send_final_reply(protocol.REPLY_RESULT, value)

    def send_error(self, message: str) -> None:
        """Fail the request with `message`."""
        self._send_final_reply(protocol.REPLY_ERROR, message)

    def cancel(self) -> None:
        """Finish the request without a reply, and call `on_cancel`."""
        if self._active_requests.pop(self.request_id, None) and self.on_cancel:
            self.on_cancel()

    def _send_final_reply(self, reply_type: str, value: object) -> None:
        self.on_cancel = None
        if self._active_requests.pop(self.request_id, None):
            try:
                self.channel.send_message((self.request_id, reply_type, value))
            except (OSError, ValueError) as error:
                message = f"cannot send the reply: {error}"
                self.channel.send_message((self.request_id, protocol.REPLY_ERROR, message))
