"""The Dockerfile, Compose and Kubernetes files: checked by their own tools, and run as plain processes."""

import json
import os
import re
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import kubernetes_validate
import msgspec
import psycopg
import pytest
import urllib3
import yaml

from shrinkship import keys
from shrinkship.client import Client
from shrinkship_bridge import Bridge
from shrinkship_server.processes.port import LOOPBACK
from tests import backends, servers
from tests.deploy.image import Image, eventually, started, wait_for
from tests.deploy.nginx import DEPLOY, localised, nginx
from tests.families import CONTRACT, make_family

NGINX = (DEPLOY / "nginx.conf").read_text()
FOLDERS = [backends.WEED, DEPLOY.parent / "build/deploy-tools/bin", os.environ["PATH"]]


def tool(name):
    found = shutil.which(name, path=os.pathsep.join(map(str, FOLDERS)))
    assert found, f"{name} is not installed; docs/reference/deployment.md says how to get it"
    return found


def compose_config(env_file):
    command = [tool("docker-compose"), "-f", DEPLOY / "compose.yaml", "--env-file", env_file, "config", "--format=json"]
    return subprocess.run(command, env={}, capture_output=True, text=True)


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    return Image(tmp_path_factory.mktemp("image"))


@pytest.fixture
def secrets(tmp_path):
    subprocess.run(DEPLOY / "make-secrets.sh", cwd=tmp_path, check=True)
    return tmp_path / ".env"


@pytest.fixture(scope="module")
def objects():
    built = subprocess.run([tool("kustomize"), "build", DEPLOY], check=True, capture_output=True).stdout
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(built)}


def pod_of(objects, kind, name):
    return objects[kind, name]["spec"]["template"]["spec"]


def ship_to_a_phone(url, token, folder):
    """Two releases, so that the server builds a patch with only what the image holds."""
    client, key, config = Client(url, token), keys.make_key(folder / "signing.pem"), folder / "device.json"
    for version in (1, 2):
        release = client.publish("digits", make_family(folder / f"v{version}", version), signing_key=key, quiet=True)
    client.rollout("digits", release)
    config.write_bytes(msgspec.json.encode(client.device_config(["digits"], trusted_keys=key)))
    return Bridge.from_config(config, cache_dir=folder / "phone").model("digits")


def test_the_image_has_no_torch_and_no_root(image):
    listed = subprocess.check_output(**image.process(entrypoint=["pip", "list", "--format=json", "--no-index"]))
    names = {each["name"].lower() for each in json.loads(listed)}
    assert {"shrinkship", "psycopg", "boto3"} <= names
    assert not [name for name in names if re.search("torch|onnxruntime|nvidia", name)]
    assert int(image.settings["USER"].partition(":")[0]) > 0


def test_compose_has_no_default_secret_and_secrets_are_never_replaced(secrets, tmp_path):
    lines = secrets.read_text().splitlines()
    assert secrets.stat().st_mode & 0o777 == 0o600
    assert subprocess.run(DEPLOY / "make-secrets.sh", cwd=tmp_path, capture_output=True).returncode
    assert secrets.read_text().splitlines() == lines
    for missing in lines:
        secrets.write_text("\n".join(line for line in lines if line != missing))
        assert f"{missing.partition('=')[0]} is missing a value" in compose_config(secrets).stderr


def test_compose_publishes_only_nginx_and_mounts_every_path_that_it_uses(secrets):
    services = json.loads(compose_config(secrets).stdout)["services"]
    assert [name for name, service in services.items() if "ports" in service] == ["nginx"]
    proxy = services["nginx"]
    assert f"listen {proxy['ports'][0]['target']} " in NGINX
    check_mounts([each["target"] for each in proxy["volumes"]] + [each.partition(":")[0] for each in proxy["tmpfs"]])


def check_mounts(mounts):
    paths = re.findall(r"(?:_path|pid|ssl_certificate\w*) (/[^\s;]+)", NGINX)
    assert len(paths) > 5
    assert [path for path in paths if not path.startswith(tuple(mounts))] == []


def test_composes_commands_take_a_release_to_a_phone(image, secrets, tmp_path, monkeypatch):
    services = json.loads(compose_config(secrets).stdout)["services"]
    given = services["postgres"]["environment"]
    store_port, *ports = backends.free_ports(10)
    assert f"server server:{image.settings['EXPOSE']} " in NGINX

    def local(value, changes):
        return json.loads(localised(json.dumps(value), changes))

    def container(name, **more):
        changes = {"@postgres:5432": f"@{LOOPBACK}:{own.port}", "s3:8333": f"{LOOPBACK}:{store_port}"}
        service = local(services[name], changes)
        return image.process(service["environment"] | more, service.get("entrypoint"), service.get("command"))

    with ExitStack() as stack:
        # What the postgres image does with its three variables.
        own = stack.enter_context(backends.postgres(tmp_path / "postgres"))
        with psycopg.connect(own.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {given['POSTGRES_DB']}")
            connection.execute(f"ALTER ROLE {given['POSTGRES_USER']} PASSWORD '{given['POSTGRES_PASSWORD']}'")
        _, program, *options = local(services["postgres"]["healthcheck"]["test"], {"5432": str(own.port)})
        subprocess.run([Path(own.command[0]).with_name(program), *options], check=True)

        (data := tmp_path / "s3").mkdir()
        command = local(services["s3"]["command"], {"/data": str(data), "0.0.0.0": LOOPBACK, "8333": str(store_port)})
        inner = [
            "s3.port.grpc",
            *(f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")),
        ]
        command += [f"-{name}={ports.pop()}" for name in inner]
        log = stack.enter_context((tmp_path / "s3.log").open("wb"))
        store = started(args=[tool("weed"), *command], env=services["s3"]["environment"], cwd=data, stderr=log)
        stack.callback(stack.enter_context(store).kill)
        for name in ("bucket", "migrate") * 2:  # as at a second `up`
            subprocess.run(**container(name), check=True)

        replicas = []
        for port in ports[: services["server"]["deploy"]["replicas"]]:
            replicas.append(f"http://{LOOPBACK}:{port}")
            stack.enter_context(started(**container("server", SHRINKSHIP_PORT=str(port))))
            wait_for(f"{replicas[-1]}/health")
            check = local(services["server"]["healthcheck"]["test"][1:], {image.settings["EXPOSE"]: str(port)})
            subprocess.run(**image.process(entrypoint=check), check=True)
        proxy = stack.enter_context(nginx(tmp_path / "nginx", replicas, limited=True))
        monkeypatch.setenv("SSL_CERT_FILE", str(proxy.certificate))
        model = ship_to_a_phone(proxy.url, services["server"]["environment"]["SHRINKSHIP_ADMIN_TOKEN"], tmp_path)
        for url in replicas:
            wait_for(f"{url}/v1/offers/digits/{CONTRACT.hash}/{servers.phone().to_segment()}", holding=b'"release":2')
        model.update()
        assert model.release == 2
        assert urllib3.request("GET", f"http://{LOOPBACK}:{store_port}/shrinkship").status == 403  # it needs a key
    assert not (image.root / "var").exists()  # so a read-only root will do


@pytest.mark.parametrize("version", ["1.31", "1.35"])
def test_the_manifests_meet_kubernetes_schemas(objects, version):
    for each in objects.values():
        kubernetes_validate.validate(each, version, strict=True)
    misspelt = json.loads(json.dumps(objects["Deployment", "server"]).replace("readinessProbe", "readynessProbe"))
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(misspelt, version, strict=True)


def test_the_manifests_agree_with_each_other_the_image_and_nginx(objects, image):
    for name in ("server", "proxy"):
        labels = objects["Deployment", name]["spec"]["template"]["metadata"]["labels"]
        assert objects["Service", name]["spec"]["selector"] == labels
        assert objects["PodDisruptionBudget", name]["spec"]["selector"]["matchLabels"] == labels
        assert objects["HorizontalPodAutoscaler", name]["spec"]["scaleTargetRef"]["name"] == name
    server, job = pod_of(objects, "Deployment", "server"), pod_of(objects, "Job", "migrate")
    proxy = pod_of(objects, "Deployment", "proxy")
    for pod in (server, job, proxy):
        [container] = pod["containers"]
        assert pod["securityContext"]["runAsNonRoot"]
        assert container["securityContext"]["readOnlyRootFilesystem"]
        assert container["resources"]["requests"].keys() >= {"cpu", "memory"}
    assert server["containers"][0]["image"] == job["containers"][0]["image"]
    assert image.settings["USER"].startswith(f"{server['securityContext']['runAsUser']}:")
    assert server["containers"][0]["ports"][0]["containerPort"] == int(image.environment["SHRINKSHIP_PORT"])
    assert f"server server:{objects['Service', 'server']['spec']['ports'][0]['port']} " in NGINX
    assert f"listen {proxy['containers'][0]['ports'][0]['containerPort']} " in NGINX
    assert objects["ConfigMap", proxy["volumes"][0]["configMap"]["name"]]["data"] == {"nginx.conf": NGINX}
    check_mounts([each["mountPath"] for each in proxy["containers"][0]["volumeMounts"]])


def test_the_load_balancer_is_one_that_keeps_clients_addresses(objects):
    service = objects["Service", "proxy"]
    prefix = "service.beta.kubernetes.io/aws-load-balancer-"
    aws = {name.removeprefix(prefix): value for name, value in service["metadata"]["annotations"].items()}
    assert service["spec"]["externalTrafficPolicy"] == "Local"
    assert (aws["type"], aws["nlb-target-type"], aws["scheme"]) == ("nlb", "instance", "internet-facing")
    assert "loadBalancerClass" not in service["spec"]  # other clouds would leave the service without a load balancer


def test_the_job_and_a_pod_run_and_the_probes_pass_even_without_the_database(objects, image, tmp_path):
    [job], [container] = (
        pod_of(objects, *each)["containers"] for each in (("Job", "migrate"), ("Deployment", "server"))
    )
    store, [port] = servers.BACKENDS[1], backends.free_ports(1)
    url, probes = f"http://{LOOPBACK}:{port}", [value for name, value in container.items() if name.endswith("Probe")]
    scraped = objects["Deployment", "server"]["spec"]["template"]["metadata"]["annotations"]["prometheus.io/path"]
    paths = [probe["httpGet"]["path"] for probe in probes] + [scraped]
    with backends.postgres(tmp_path) as database:
        named = {"SHRINKSHIP_DATABASE": database.fresh(), "SHRINKSHIP_BLOBS": store.fresh()}
        named["SHRINKSHIP_ADMIN_TOKEN"] = os.urandom(24).hex()
        assert {each["name"] for each in container["env"]} == named.keys()
        secret = named | store.environment
        subprocess.run(**image.process(secret, command=job["args"]), check=True)
        with started(**image.process(secret | {"SHRINKSHIP_PORT": str(port)}, command=container["args"])) as pod:
            for path in paths:
                wait_for(url + path)
            database.stop()  # pods that all went unready now would end the check-ins that they can still answer
            assert [urllib3.request("GET", url + path).status for path in paths] == [200] * 4
            pod.terminate()
            ready, alive = (url + container[f"{kind}Probe"]["httpGet"]["path"] for kind in ("readiness", "liveness"))
            eventually(lambda: urllib3.request("GET", ready, retries=False).status == 503)
            assert urllib3.request("GET", alive).status == 200
    assert pod.returncode == 0
