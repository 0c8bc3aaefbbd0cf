"""What the tests of transports share: the schemes, and certificates as people make them."""

import ctypes.util
import functools
import os
import shutil
import subprocess

from conftest import require

PORTED = ["tcp", "tls", "ucx"]
SCHEMES = [*PORTED, "unix", "inproc"]


@functools.cache
def has_ucx():
    return bool(os.environ.get("WHIMBREL_UCX_LIBRARY") or ctypes.util.find_library("ucp"))


def needs(scheme):
    require(scheme != "ucx" or has_ucx(), "UCX (libucx0)")


class Authority:
    """Makes its files in ``folder`` with the ``openssl`` command."""

    def __init__(self, folder, name, key="ec"):
        require(shutil.which("openssl"), "openssl")
        self.folder, self.name, self.file = folder, name, folder / f"{name}.pem"
        self.key = ["rsa:2048"] if key == "rsa" else ["ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
        self.request(name, "-x509", "-out", self.file)

    def openssl(self, *args, input=None):
        command = ["openssl", *map(str, args)]
        return subprocess.run(command, input=input, cwd=self.folder, capture_output=True, check=True).stdout

    def request(self, name, *args):
        return self.openssl(
            "req", "-newkey", *self.key, "-nodes", "-keyout", f"{name}.key", "-subj", f"/CN={name}", *args
        )

    def sign(self, name, days=1):
        """The paths of a new certificate and its key. With no days, it expires as it is made."""
        (self.folder / "member.ext").write_text("basicConstraints=CA:FALSE\n")
        signing = ("-CA", self.file, "-CAkey", f"{self.name}.key", "-days", days, "-extfile", "member.ext")
        self.openssl("x509", "-req", *signing, "-out", f"{name}.pem", input=self.request(name))
        return self.folder / f"{name}.pem", self.folder / f"{name}.key"
