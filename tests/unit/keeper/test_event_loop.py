import os

from cri_shim.keeper.event_loop import EventLoop
from cri_shim.keeper.transport import close_fds


def test_a_stale_event_is_not_delivered_to_a_reused_descriptor():
    """A live container's pidfd that got a dead one's event would be reported as exited."""
    loop = EventLoop()
    notified_fds = []
    first_fd = os.eventfd(1)
    second_fd = os.eventfd(1)
    idle_fd = os.eventfd(0)

    def reuse_fd(fd):
        loop.remove_reader(fd)
        os.dup2(idle_fd, fd)
        loop.add_reader(fd, lambda: notified_fds.append(fd))

    loop.add_reader(first_fd, lambda: reuse_fd(second_fd))
    loop.add_reader(second_fd, lambda: reuse_fd(first_fd))
    loop.run_once()
    close_fds([first_fd, second_fd, idle_fd])
    assert not notified_fds
