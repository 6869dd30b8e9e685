"""A real PostgreSQL, PgBouncer and S3 store, each on loopback with a folder of its own.

    with postgres(folder) as database, seaweedfs(folder) as store:
        location = Location(home, database.fresh(), store.fresh())

While `seaweedfs` is open, boto3's variables point at it, here and in child processes.
"""

import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import boto3
import psycopg
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

HOST = "127.0.0.1"
START_S = 120
WEED = Path(__file__).parents[1] / "build/seaweedfs/bin"


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


def _program(name, *folders):
    found = shutil.which(name, path=os.pathsep.join([*map(str, folders), os.environ["PATH"]]))
    if not found:
        raise RuntimeError(f"{name} is not installed; `make test-production` says how to get it")
    return found


class _Service:
    def __init__(self, command, log, **options):
        self.command, self.log, self.options, self.process = command, log, options, None

    def start(self):
        """Returns once it answers. The port and the data are those of before."""
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(self.command, stdout=log, stderr=log, **self.options)
        deadline = time.monotonic() + START_S
        while not self._answers():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{self.command[0]} did not start:\n{self.log.read_text()[-2000:]}")
            time.sleep(0.1)

    def restart(self):
        self.stop()
        self.start()

    def _end(self, how):
        if self.process:
            self.process.send_signal(how)
            self.process.wait()


class Postgres(_Service):
    def __init__(self, folder, data):
        folders = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
        [self.port], self.password = free_ports(1), secrets.token_hex(12)
        options = {"cwd": data}
        (data / "password").write_text(self.password)
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            options["user"] = "nobody"
            for path in (data, data / "password"):
                shutil.chown(path, "nobody")
        # A collation like most servers', in which "a" sorts before "B".
        locale = ["--encoding=UTF8", "--locale=C", "--locale-provider=icu", "--icu-locale=en-US"]
        login = ["--username=shrinkship", "--pwfile=password", "--auth=scram-sha-256"]
        initdb = [_program("initdb", *folders), "--no-sync", *locale, *login, "data"]
        subprocess.run(initdb, check=True, stdout=subprocess.DEVNULL, **options)
        command = [_program("postgres", *folders), "-D", "data", "-h", HOST, "-p", str(self.port), "-k", ""]
        super().__init__([*command, "-c", "timezone=Pacific/Auckland"], folder / "postgres.log", **options)

    def url(self, name):
        return f"postgresql://shrinkship:{self.password}@{HOST}:{self.port}/{name}"

    def fresh(self):
        """The URL of a new, empty database."""
        name = f"test_{secrets.token_hex(6)}"
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def stop(self, crash=False):
        """With `crash` there is no checkpoint, and the next start recovers from the log."""
        self._end(signal.SIGQUIT if crash else signal.SIGINT)

    def _answers(self):
        return _connects(self.url("postgres"))


class PgBouncer(_Service):
    """In transaction mode, with so few sessions that clients must share them, and take them in turn."""

    def __init__(self, folder, database, sessions):
        self.database, [self.port] = database, free_ports(1)
        (folder / "users.txt").write_text(f'"shrinkship" "{database.password}"\n')
        settings = {
            "listen_addr": HOST,
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "scram-sha-256",
            "auth_file": "users.txt",
            "pool_mode": "transaction",
            "default_pool_size": sessions,
            "server_round_robin": 1,
        }
        lines = ["[databases]", f"* = host={HOST} port={database.port}", "[pgbouncer]"]
        lines += [f"{name} = {value}" for name, value in settings.items()]
        (folder / "pgbouncer.ini").write_text("\n".join(lines))
        as_user = ["--user=nobody"] if os.geteuid() == 0 else []  # it refuses to run as root
        command = [_program("pgbouncer", "/usr/sbin"), *as_user, "pgbouncer.ini"]
        super().__init__(command, folder / "pgbouncer.log", cwd=folder)

    def fresh(self):
        return self._pooled(self.database.fresh())

    def stop(self):
        self._end(signal.SIGKILL)

    def _pooled(self, url):
        return url.replace(f":{self.database.port}/", f":{self.port}/")

    def _answers(self):
        return _connects(self._pooled(self.database.url("postgres")))


def _connects(url):
    try:
        psycopg.connect(url).close()
    except psycopg.OperationalError:
        return False
    return True


class SeaweedFS(_Service):
    BUCKET = "shrinkship"

    def __init__(self, folder):
        data = folder / "seaweedfs"
        data.mkdir()
        names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
        ports = dict(zip(names, free_ports(len(names)), strict=True))
        self.port, key, secret = ports["s3.port"], secrets.token_hex(8), secrets.token_hex(16)
        self.endpoint, self.ports = f"http://{HOST}:{self.port}", list(ports.values())
        self.environment = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ENDPOINT_URL_S3": self.endpoint,
            "AWS_ACCESS_KEY_ID": key,
            "AWS_SECRET_ACCESS_KEY": secret,
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }
        keys = [{"accessKey": key, "secretKey": secret}]
        user = {"name": "tests", "credentials": keys, "actions": ["Admin", "Read", "List", "Write"]}
        (data / "s3.json").write_text(json.dumps({"identities": [user]}))
        options = ports | {
            "dir": ".",
            "ip": HOST,
            "ip.bind": HOST,
            "s3.ip.bind": HOST,
            "s3.config": "s3.json",
            "s3.port.iceberg": 0,
            "master.telemetry": "false",
            "master.raftHashicorp": "true",
            "master.electionTimeout": "1s",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 100,
            "volume.minFreeSpace": "100MiB",
            "volume.preStopSeconds": 0,
        }
        command = [_program("weed", WEED), "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
        super().__init__(command, folder / "seaweedfs.log", cwd=data)

    def client(self):
        return boto3.Session().client("s3", config=Config(retries={"total_max_attempts": 1}, read_timeout=20))

    def fresh(self):
        """The URL of a new, empty prefix. Each bucket would take volumes of its own."""
        return f"s3://{self.BUCKET}/{secrets.token_hex(6)}"

    def stop(self):
        self._end(signal.SIGKILL)
        for port in self.ports:
            for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                path.unlink(missing_ok=True)

    def _answers(self):
        client = self.client()
        try:
            if not client.list_buckets()["Buckets"]:
                client.create_bucket(Bucket=self.BUCKET)
            client.put_object(Bucket=self.BUCKET, Key="probe", Body=bytes(4096))
            client.get_object(Bucket=self.BUCKET, Key="probe")["Body"].read()  # the first read can take seconds
        except (BotoCoreError, ClientError):
            return False
        return True


@contextmanager
def postgres(folder):
    folder.mkdir(parents=True, exist_ok=True)
    # The data is not under `folder`, which another user may be unable to enter.
    with tempfile.TemporaryDirectory(prefix="postgres-") as data, _started(Postgres(folder, Path(data))) as service:
        yield service


def pgbouncer(folder, database, sessions=2):
    folder.mkdir(parents=True, exist_ok=True)
    return _started(PgBouncer(folder, database, sessions))


@contextmanager
def seaweedfs(folder):
    folder.mkdir(parents=True, exist_ok=True)
    service = SeaweedFS(folder)
    with mock.patch.dict(os.environ, service.environment):
        for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN"):
            os.environ.pop(name, None)
        with _started(service):
            yield service


@contextmanager
def _started(service):
    try:
        service.start()
        yield service
    finally:
        service.stop()
