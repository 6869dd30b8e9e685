"""The Dockerfile's steps and a container's command, as plain processes under a folder that stands in for its root."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import urllib3
from dockerfile_parse import DockerfileParser

from shrinkship_server.processes.port import LOOPBACK
from tests.deploy.nginx import DEPLOY


class Image:
    """Runs the build stage. The last stage only makes a user, and copies what that built."""

    def __init__(self, root):
        with (DEPLOY / "Dockerfile").open("rb") as file:
            parser = DockerfileParser(fileobj=file, cache_content=True)
            steps, self.environment = [(each["instruction"], each["value"]) for each in parser.structure], parser.envs
        last_stage = max(at for at, (name, _) in enumerate(steps) if name == "FROM")
        self.root, self.settings = root, dict(steps[last_stage:])
        sent = (DEPLOY / "Dockerfile.dockerignore").read_text().split()
        for name, value in steps[:last_stage]:
            if name == "WORKDIR":
                (folder := root / value.lstrip("/")).mkdir()
            elif name == "COPY":
                *sources, target = value.split()
                for source in sources:
                    assert f"!{source}" in sent
                    copy = shutil.copytree if (DEPLOY.parent / source).is_dir() else shutil.copy
                    copy(DEPLOY.parent / source, folder / target)
            elif name == "RUN":
                path = f"{Path(sys.base_prefix, 'bin')}:{Path(sys.executable).parent}:{os.environ['PATH']}"
                subprocess.run(self.local(value), shell=True, cwd=folder, env=os.environ | {"PATH": path}, check=True)
        shutil.rmtree(folder)

    def local(self, text):
        for path in ("/opt/shrinkship", "/var/lib/shrinkship"):
            text = text.replace(path, f"{self.root}{path}")
        return text.replace("0.0.0.0", LOOPBACK)

    def process(self, environment=(), entrypoint=None, command=None):
        """Arguments for subprocess. As in a container, nothing of this process's environment is passed on."""
        command = command or ([] if entrypoint else json.loads(self.settings["CMD"]))
        arguments = [*(entrypoint or json.loads(self.settings["ENTRYPOINT"])), *command]
        variables = {name: self.local(value) for name, value in (self.environment | dict(environment)).items()}
        return {"args": arguments, "env": variables | {"AWS_EC2_METADATA_DISABLED": "true"}, "cwd": self.root}


@contextmanager
def started(**process):
    with subprocess.Popen(**process) as child:
        try:
            yield child
        finally:
            child.terminate()


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in a minute"
        time.sleep(0.05)


def wait_for(url, holding=b""):
    def answers():
        with suppress(urllib3.exceptions.HTTPError):
            answer = urllib3.request("GET", url, retries=False)
            return answer.status == 200 and holding in answer.data

    eventually(answers)
