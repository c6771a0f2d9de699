"""TLS contexts from an endpoint's settings, and TLS errors that name the setting to change."""

import os
import ssl
from contextlib import suppress
lazy import glob

from cri_shim.registry.errors import FetchError
from cri_shim.registry.types import TlsSettings

# OpenSSL's X509_V_ERR_HOSTNAME_MISMATCH and X509_V_ERR_IP_ADDRESS_MISMATCH
_NAME_MISMATCH_CODES = (62, 64)
# X509_V_ERR_CERT_NOT_YET_VALID and X509_V_ERR_CERT_HAS_EXPIRED
_VALIDITY_PERIOD_CODES = (9, 10)
_PLAIN_HTTP_REASONS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE", "PACKET_LENGTH_TOO_LONG")


class TlsRejected(FetchError):
    """The server uses TLS, but one side rejected the other."""


class UntrustedCertificate(TlsRejected):
    """The server's certificate failed verification."""


def create_tls_context(settings: TlsSettings) -> ssl.SSLContext:
    """Create a client context from `settings`. Raise FetchError if a file cannot be loaded.

    It reads the system's CA directory on demand. The CA bundle takes 60 ms to load, so the caller
    calls `load_system_certificates` only after UntrustedCertificate.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    # Like Go, accept a server without RFC 5746, such as some TLS proxies, but never renegotiate.
    context.options |= ssl.OP_LEGACY_SERVER_CONNECT | ssl.OP_NO_RENEGOTIATION
    if settings.skip_verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    elif ca_directory := ssl.get_default_verify_paths().capath:
        context.load_verify_locations(capath=ca_directory)
    path = ""
    try:
        for path in settings.ca_files:
            context.load_verify_locations(path)
        for path, key_path in settings.client_certificates:
            context.load_cert_chain(path, key_path or None, password="")
    except OSError as error:
        raise FetchError("refused", f"cannot load the certificate {path}: {error}") from None
    return context


def load_system_certificates(context: ssl.SSLContext) -> None:
    """Add the system's CA bundle to `context`, and the files in its CA directories.

    OpenSSL finds a file there only through a link that is named after its hash. Go needs none.
    """
    context.load_default_certs()
    defaults = ssl.get_default_verify_paths()
    directories = os.environ.get(defaults.openssl_capath_env, defaults.openssl_capath)
    for directory in filter(None, directories.split(":")):
        hash_links = glob.glob(os.path.join(glob.escape(directory), "????????.[0-9]"))
        known_paths = set(map(os.path.realpath, [defaults.cafile or "", *hash_links]))
        paths = map(os.path.realpath, glob.glob(os.path.join(glob.escape(directory), "*")))
        for path in filter(os.path.isfile, set(paths) - known_paths):
            with suppress(OSError):  # not a certificate
                context.load_verify_locations(path)


def convert_tls_error(error: ssl.SSLError, prefix: str, config_path: str) -> FetchError:
    """Convert `error`, with `prefix` and the key of `config_path` that would fix it."""
    message = f"{prefix}TLS: {error}"
    reason = getattr(error, "reason", None) or ""
    if isinstance(error, ssl.SSLCertVerificationError):
        if error.verify_code in _NAME_MISMATCH_CODES:
            fix = "set `server` to a name in the certificate, or `skip_verify = true`,"
        elif error.verify_code in _VALIDITY_PERIOD_CODES:
            fix = "check the node's clock, renew the certificate, or set `skip_verify = true`"
        else:
            fix = "set `ca` to the server's CA certificate, or `skip_verify = true`,"
        return UntrustedCertificate("refused", f"{message}; {fix} in {config_path}")
    if "ALERT" in reason:
        fix = "if the server requires a client certificate, set `client`"
        return TlsRejected("refused", f"{message}; {fix} in {config_path}")
    if reason in _PLAIN_HTTP_REASONS:
        message += (
            f"; if the server uses plain HTTP, set `server` to its http:// URL in {config_path}"
        )
    return FetchError("unavailable", message)
