"""Makes documented configs loadable without their secrets."""

import re

from support.network import make_certificate


def substitute_placeholders(text, directory):
    """Replace each variable and each secret file with a dummy value."""
    secret = "http://127.0.0.1:9/a-made-up-secret"
    (directory / "secret").write_text(f"{secret}\nBEGIN NATS USER JWT\nBEGIN USER NKEY SEED")
    if re.search(r"(ca|cert|key)_file", text):
        certificate = make_certificate(directory)
        text = re.sub(r"(ca|cert)_file: [^\s,}]+", rf"\1_file: {certificate['cert']}", text)
        text = re.sub(r"key_file: [^\s,}]+", f"key_file: {certificate['key']}", text)
    text = re.sub(r"credentials_file: [^\s,}]+", "credentials_file: secret", text)
    return re.sub(r'\{file: ("[^"]*"|[^}]*)}|\$\{\w+}', secret, text)
