"""A real sshd on loopback, with keys and a home folder of its own, and an `ssh` that knows it as `rig`."""

import contextlib
import importlib.metadata
import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
import zipfile
from pathlib import Path

from tests.loopback import kill_tree

SSHD = shutil.which("sshd") or shutil.which("sshd", path="/usr/sbin")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def pack_wheels(folder, packages):
    """From this environment, because tests download nothing."""
    folder.mkdir(exist_ok=True)
    for package in map(importlib.metadata.distribution, packages):
        tag = package.read_text("WHEEL").split("Tag: ")[-1].split()[0]
        with zipfile.ZipFile(folder / f"{package.name.replace('-', '_')}-{package.version}-{tag}.whl", "w") as wheel:
            for file in package.files:
                if file.parts[0] != ".." and file.suffix != ".pyc":
                    wheel.write(file.locate(), file.as_posix())


@contextlib.contextmanager
def serving(folder, **variables):
    """Yields the server's process. `folder/bin` has the `ssh`, and `folder/home/bin` the device's `python3`."""
    port, home = free_port(), folder / "home"
    for each in (folder / "bin", home / "bin"):
        each.mkdir(parents=True)
    (home / "bin/python3").symlink_to(Path(sys.executable).resolve())
    (home / ".bashrc").write_text("printf 'A login script prints this.'\n")
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    variables |= {"HOME": home, "WORKBENCH_LOCKS": folder, "PATH": f"{home}/bin:/usr/bin:/bin"}
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\n"
        "StrictModes no\nPasswordAuthentication no\nPidFile none\nPermitUserRC no\n"
        f"SetEnv {' '.join(f'{name}={value}' for name, value in variables.items())}\n"
    )
    (folder / "known_hosts").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    (folder / "ssh_config").write_text(
        f"Host off\nPort {free_port()}\nHost stranger\nUserKnownHostsFile /dev/null\n"
        f"Host *\nHostName 127.0.0.1\nPort {port}\nIdentityFile {folder}/user\nIdentityAgent none\n"
        f"UserKnownHostsFile {folder}/known_hosts\nStrictHostKeyChecking yes\nBatchMode yes\n"
    )
    client = shlex.join([shutil.which("ssh"), "-F", str(folder / "ssh_config")])
    (folder / "bin/ssh").write_text(f'#!/bin/sh\nexec {client} "$@"\n')
    (folder / "bin/ssh").chmod(0o755)
    if os.getuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)
    server = subprocess.Popen([SSHD, "-D", "-f", folder / "sshd_config", "-E", log := folder / "sshd.log"])
    try:
        while not (log.exists() and "listening" in log.read_text()):
            assert server.poll() is None, log.read_text()
            time.sleep(0.05)
        yield server
    finally:
        kill_tree(server.pid)
        server.wait()
