"""The shipped nginx config as a plain process on loopback. Only its paths, ports and addresses are changed.

with nginx(folder, [server.url]) as proxy:
    proxy.http.request("GET", f"{proxy.url}/health")

Other clients trust it with SSL_CERT_FILE set to `proxy.certificate`.
"""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import urllib3

from shrinkship_server.processes.port import LOOPBACK, free_address

DEPLOY = Path(__file__).parents[2] / "deploy"


@dataclass
class Proxy:
    url: str
    port: int
    certificate: Path
    log: Path
    state: Path
    process: subprocess.Popen
    http: urllib3.PoolManager


def make_certificate(folder):
    """Writes tls.crt and tls.key, for the loopback address."""
    folder.mkdir(parents=True, exist_ok=True)
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30 -subj /CN=localhost"
    more = f"-addext subjectAltName=IP:{LOOPBACK},DNS:localhost -keyout tls.key -out tls.crt"
    subprocess.run(f"{command} {more}".split(), cwd=folder, check=True, capture_output=True)
    return folder / "tls.crt"


def localised(config, changes):
    for shipped, local in changes.items():
        assert shipped in config, f"deploy/nginx.conf no longer holds {shipped!r}"
        config = config.replace(shipped, local)
    return config


@contextmanager
def nginx(folder, upstreams, *, limited=False, behind=None, cpus=None):
    """`upstreams` are the replicas' URLs, and `cpus` is a list for taskset, such as "0".

    Loopback is listed among the addresses with no rate limit, unless `limited`. `behind` is a load balancer's address.
    """
    program = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
    assert program, "nginx is not installed"
    certificate, log, (_, port) = make_certificate(folder), folder / "nginx.log", free_address(LOOPBACK, 0)
    # Not in `folder`: started by root, the workers run as nobody, who cannot enter pytest's folders.
    with tempfile.TemporaryDirectory(prefix="nginx-") as state, log.open("ab") as output:
        Path(state).chmod(0o755)
        changes = {
            "/var/cache/nginx": state,
            "/run/nginx": state,
            "/etc/shrinkship/tls": str(folder.resolve()),
            "listen 8443": f"listen {LOOPBACK}:{port}",
            "server server:8470 max_fails=0;": " ".join(
                f"server {urlsplit(url).netloc} max_fails=0;" for url in upstreams
            ),
            "# 192.0.2.0/24 1;": "" if limited else f"{LOOPBACK} 1;",
            "# set_real_ip_from 198.51.100.0/24;": f"set_real_ip_from {behind};" if behind else "",
        }
        config = folder.resolve() / "nginx.conf"
        config.write_text(localised((DEPLOY / "nginx.conf").read_text(), changes))
        command = [*(["taskset", "-c", cpus] if cpus else []), program, "-e", "stderr", "-c", config]
        process = subprocess.Popen([*command, "-g", "daemon off;"], stdout=output, stderr=output)
        try:
            _wait_until_up(process, port, log)
            with urllib3.PoolManager(ca_certs=str(certificate), retries=False, timeout=60, maxsize=16) as http:
                yield Proxy(f"https://{LOOPBACK}:{port}", port, certificate, log, Path(state), process, http)
        finally:
            process.terminate()
            process.wait()


def _wait_until_up(process, port, log):
    deadline = time.monotonic() + 30
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(ConnectionRefusedError), socket.create_connection((LOOPBACK, port)):
            return
        time.sleep(0.02)
    raise AssertionError(f"nginx did not start: {log.read_text()}")
