import ssl
from pathlib import Path

import pytest

from isolarm.util.tls import create_tls_context
from support.network import make_certificate


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The paths of a self-signed certificate and of its key."""
    return tuple(map(Path, make_certificate(tmp_path_factory.mktemp("tls")).values()))


def test_client_trusts_only_given_authority(files):
    context = create_tls_context(files[0])
    assert (context.verify_mode, context.check_hostname) == (ssl.CERT_REQUIRED, True)
    assert context.cert_store_stats()["x509"] == 1


def test_server_requires_client_certificate_only_with_ca(files):
    assert create_tls_context(None, *files, is_server=True).verify_mode == ssl.CERT_NONE
    assert create_tls_context(files[0], *files, is_server=True).verify_mode == ssl.CERT_REQUIRED


@pytest.mark.parametrize("is_server", [False, True])
def test_errors_name_file_and_cause(files, tmp_path, is_server):
    cert, key = files
    with pytest.raises(ValueError, match=r"TLS file \S+absent.pem: No such file"):
        create_tls_context(cert, cert, tmp_path / "absent.pem", is_server=is_server)
    with pytest.raises(ValueError, match=r"key.pem: expected PEM certificates$"):
        create_tls_context(key, is_server=is_server)
    with pytest.raises(LookupError, match=r"cert.pem: expected .* matching unencrypted key"):
        create_tls_context(None, cert, is_server=is_server, error_type=LookupError)
