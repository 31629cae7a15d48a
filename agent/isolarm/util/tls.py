"""Creates the TLS contexts of all clients and servers."""

import ssl
from collections.abc import Callable
from pathlib import Path


def create_tls_context(
    ca: Path | None,
    cert: Path | None = None,
    key: Path | None = None,
    *,
    is_server: bool = False,
    error_type: Callable[[str], Exception] = ValueError,
) -> ssl.SSLContext:
    """Create a context that verifies peers against `ca`, and presents `cert` and `key` to them.

    Without `ca`, a client trusts the system's authorities and a server requests no certificate.
    An unreadable or invalid file raises `error_type`.
    """
    paths = [path for path in (ca, cert, key) if path]
    try:
        for path in paths:  # the errors of `ssl` do not name the file
            path.open("rb").close()
        if is_server:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            # A client that never reads would reset the connection over an unread session ticket,
            # and lose the data that it has sent.
            context.num_tickets = 0
            if ca:
                context.load_verify_locations(ca)
                context.verify_mode = ssl.CERT_REQUIRED
        else:
            context = ssl.create_default_context(cafile=ca)
        if cert:
            # Without `password`, OpenSSL would prompt on the terminal for an encrypted key.
            context.load_cert_chain(cert, key, password="")
    except ssl.SSLError:
        expected = "PEM certificates and a matching unencrypted key" if cert else "PEM certificates"
        names = ", ".join(map(str, paths))
        raise error_type(f"cannot read the certificates in {names}: expected {expected}") from None
    except OSError as error:
        raise error_type(f"cannot read the TLS file {error.filename}: {error.strerror}") from None
    return context
