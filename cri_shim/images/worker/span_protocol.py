"""The messages between the daemon and the span fetcher. Commands are pickled, reports are JSON.

A new daemon replaces the fetcher, so these need not be compatible between releases.
"""

from typing import NamedTuple

from cri_shim.registry.types import EndpointEvent, RegistryLocation

REPORT_INTERVAL_SECONDS = 0.2
MAX_EVENT_FD = 1 << 16

type FileRanges = dict[bytes, list[tuple[int, int]]]
"""The offset and length of each range to prefetch, by normalized path."""


class AddLayer(NamedTuple):
    """Serve the layer in `directory` from `location`, which replaces any earlier one."""

    directory: str
    location: RegistryLocation


class RemoveLayer(NamedTuple):
    """Stop serving the layer in `directory`."""

    directory: str


class StartBackground(NamedTuple):
    """Allow the background download of the layer in `directory`, whose pull has returned."""

    directory: str


class Prefetch(NamedTuple):
    """Fetch `files` of the layer in `directory` before they are read."""

    directory: str
    files: FileRanges


class SetLimits(NamedTuple):
    """Apply the node's settings."""

    free_slot_count: int
    """The registries that may have background downloads: the download slots that no pull uses."""
    connection_count: int
    """The background requests to one registry."""
    max_layer_bytes: int
    read_timeout: float


type Command = AddLayer | RemoveLayer | StartBackground | Prefetch | SetLimits


class LayerStatus(NamedTuple):
    """The progress of one layer."""

    missing_bytes: int
    """The compressed size of the spans that are missing."""
    failing_seconds: float
    """The time since a request first failed, with no success since. 0 if the latest succeeded."""
    last_error: str
    endpoint_events: list[EndpointEvent]
    has_verdict: bool


class SpanReport(NamedTuple):
    """Sent every REPORT_INTERVAL_SECONDS. The counters are increments since the previous report."""

    layers: dict[str, LayerStatus]
    received_bytes: int
    delayed_read_count: int
    delay_seconds: float
    failed_read_count: int
