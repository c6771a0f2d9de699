"""The errors by which NRI plugins fail an RPC."""

from cri_shim.errors import CriError


class NriPluginFailed(CriError):
    """A plugin returned an error or an invalid change, or a required answer is missing."""

    code = "UNKNOWN"
    reason = "NRI_PLUGIN_FAILED"


class NriConflict(CriError):
    """Two plugins set the same field."""

    code = "FAILED_PRECONDITION"
    reason = "NRI_CONFLICT"
    is_terminal = True


class NriRejected(CriError):
    """A validator rejected the container. A retry succeeds once a required plugin connects."""

    code = "PERMISSION_DENIED"
    reason = "NRI_REJECTED"
