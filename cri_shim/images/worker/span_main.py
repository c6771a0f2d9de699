"""The span fetcher's entry point."""

import gc
import resource
import sys

from cri_shim.images.worker.pending_reads import PendingReads
from cri_shim.images.worker.span_protocol import MAX_EVENT_FD
from cri_shim.linux import syscalls
lazy from cri_shim.images.worker.job_runner import drop_privileges
lazy from cri_shim.images.worker.span_fetcher import SpanFetcher
lazy from cri_shim.registry.preload import preload_client

_PR_SET_PDEATHSIG = 1
_SWITCH_INTERVAL_SECONDS = 0.001


def main() -> None:
    """Run the fetcher. The arguments are the layers' directory, two descriptors and `sys.path`."""
    layers_directory, group_fd, journal_fd, *search_path = sys.argv[1:]
    sys.path += [directory for directory in search_path if directory not in sys.path]
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, MAX_EVENT_FD), hard_limit))
    reads = PendingReads(int(group_fd), int(journal_fd))
    gc.disable()
    preload_client()
    fetcher = SpanFetcher(layers_directory, int(group_fd), reads)
    gc.freeze()
    gc.enable()
    drop_privileges()
    syscalls.prctl(_PR_SET_PDEATHSIG, 0)  # Containers need it while the daemon is down.
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    fetcher.run_forever()
