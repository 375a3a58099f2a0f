"""A throwaway certificate authority, and one certificate that servers and clients both use."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

from cachectl.sandbox.binaries import openssl_program

# A name and no address, as managed services have, while the servers announce 127.0.0.1.
SERVER_NAME = "localhost"
_CONFIG = f"""
[req]
distinguished_name = name
[name]
[ca]
basicConstraints = critical, CA:true
keyUsage = keyCertSign
subjectKeyIdentifier = hash
[leaf]
subjectAltName = DNS:{SERVER_NAME}
authorityKeyIdentifier = keyid
"""


@dataclass(frozen=True)
class Certificates:
    ca: Path
    cert: Path
    key: Path


def make_certificates(folder: Path) -> Certificates:
    (folder / "openssl.cnf").write_text(_CONFIG)
    request = "req -config openssl.cnf -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
    for step in (
        f"{request} -x509 -extensions ca -days 2 -subj /CN=sandbox -keyout ca.key -out ca.crt",
        f"{request} -subj /CN={SERVER_NAME} -keyout tls.key -out tls.csr",
        "x509 -req -in tls.csr -CA ca.crt -CAkey ca.key -set_serial 1 -days 2"
        " -extfile openssl.cnf -extensions leaf -out tls.crt",
    ):
        subprocess.run(
            [openssl_program(), *step.split()], cwd=folder, check=True, capture_output=True
        )
    return Certificates(folder / "ca.crt", folder / "tls.crt", folder / "tls.key")
