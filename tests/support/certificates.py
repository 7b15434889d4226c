"""A private authority, and certificates from it, made with openssl."""

import subprocess

from shoal.security import Tls

_NEW_KEY = "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"


def make_tls(folder, names="DNS:localhost,IP:127.0.0.1"):
    """The files of one certificate that is good for a server and for a client, with its authority's."""

    def issue(name, *flags):
        files = "-keyout", f"{name}.key", "-out", f"{name}.pem"
        command = ["openssl", "req", "-x509", *_NEW_KEY, "-days", "2", "-subj", f"/CN={name}", *files, *flags]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)

    issue("ca", "-addext", "keyUsage=keyCertSign")
    extensions = "-addext", f"subjectAltName={names}", "-addext", "basicConstraints=CA:FALSE"
    issue("leaf", "-CA", "ca.pem", "-CAkey", "ca.key", *extensions)
    return Tls(str(folder / "leaf.pem"), str(folder / "leaf.key"), str(folder / "ca.pem"))
