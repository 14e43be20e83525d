"""TLS contexts for https, amqps and tls addresses, with errors that name the setting to fix."""

import ssl
from pathlib import Path

from dualplane.schemas.errors import InvalidInput


def client_context(ca: Path | str | None) -> ssl.SSLContext | None:
    """Trusts the certificates in `ca`. Returns None without one, so that each client uses the system's."""
    if not ca:
        return None
    try:
        return ssl.create_default_context(cafile=ca)
    except OSError as error:
        raise InvalidInput(f"cannot read certificates from {ca} ({error.strerror}); check DUALPLANE_TLS_CA") from None


def server_context(certificate: Path | None, key: Path | None) -> ssl.SSLContext | None:
    if certificate is None and key is None:
        return None
    if certificate is None or key is None:
        raise InvalidInput("TLS needs both DUALPLANE_TLS_CERT and DUALPLANE_TLS_KEY")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, password="")  # Or OpenSSL would ask on the terminal.
    except OSError as error:
        raise InvalidInput(
            f"cannot use {certificate} with {key} ({error.strerror}); give a PEM certificate and its unencrypted key"
        ) from None
    return context
