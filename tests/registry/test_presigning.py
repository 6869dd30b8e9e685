"""The links that devices get to S3. The keys are made up, and no request leaves the process."""

import os
from contextlib import nullcontext
from io import BytesIO
from unittest import TestCase
from urllib.parse import parse_qs, urlsplit

import pytest
from botocore.awsrequest import AWSResponse
from botocore.exceptions import NoCredentialsError
from urllib3 import HTTPResponse

from shrinkship_bridge.errors import InputError
from shrinkship_registry.location import Location
from shrinkship_registry.storage.bucket import open_bucket
from shrinkship_registry.storage.cdn import check_cdn

HASH = "a" * 64
PROFILES = """
[profile zurich]
region = eu-central-2
[profile paths]
region = eu-central-2
s3 =
  addressing_style = path
[profile own]
endpoint_url = http://127.0.0.1:9000
"""


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """Opens one with only the given AWS_ variables. `answer` stands in for every request."""
    (tmp_path / "config").write_text(PROFILES)
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)

    def opened(name, variables, answer=lambda **_: pytest.fail("a request was made")):
        fixed = {"CONFIG_FILE": tmp_path / "config", "SHARED_CREDENTIALS_FILE": os.devnull}
        fixed |= {"ACCESS_KEY_ID": "key", "SECRET_ACCESS_KEY": "secret", "EC2_METADATA_DISABLED": "true"}
        for variable, value in (fixed | variables).items():
            monkeypatch.setenv(f"AWS_{variable}", str(value))
        public, _ = open_bucket(f"s3://{name}")
        public.client.meta.events.register("before-send", answer)
        return public

    return opened


@pytest.mark.parametrize(
    ("name", "variables", "start", "region"),
    [
        ("models", {"REGION": "af-south-1"}, "https://models.s3.af-south-1.amazonaws.com", None),
        (
            "models",
            {"DEFAULT_REGION": "il-central-1", "REGION": ""},
            "https://models.s3.il-central-1.amazonaws.com",
            None,
        ),
        (
            "models",
            {"REGION": "ap-east-1", "DEFAULT_REGION": "us-west-2"},
            "https://models.s3.ap-east-1.amazonaws.com",
            None,
        ),
        ("models", {"PROFILE": "zurich"}, "https://models.s3.eu-central-2.amazonaws.com", None),
        ("models", {"PROFILE": "paths"}, "https://s3.eu-central-2.amazonaws.com/models", None),
        ("models", {"REGION": "cn-north-1"}, "https://models.s3.cn-north-1.amazonaws.com.cn", None),
        ("my.models", {"REGION": "af-south-1"}, "https://s3.af-south-1.amazonaws.com/my.models", None),
        ("models", {}, "https://models.s3.amazonaws.com", "us-east-1"),
        ("models", {"ENDPOINT_URL": "http://localhost:8333", "REGION": "auto"}, "http://localhost:8333/models", "auto"),
        ("models", {"ENDPOINT_URL_S3": "https://localhost"}, "https://localhost/models", "us-east-1"),
        ("models", {"PROFILE": "own"}, "http://127.0.0.1:9000/models", "us-east-1"),
    ],
)
def test_a_link_names_the_regions_host_or_the_own_endpoint(bucket, name, variables, start, region):
    url = bucket(name, variables).presigned_url(HASH)
    assert url.startswith(f"{start}/public/{HASH}?")
    signed_for = parse_qs(urlsplit(url).query)["X-Amz-Credential"][0].split("/")[2]
    assert signed_for == (region or start.partition("s3.")[2].partition(".")[0])


@pytest.mark.parametrize(
    ("variables", "status", "region", "refused"),
    [
        ({}, 200, "us-east-1", False),
        ({}, 200, "eu-west-1", True),
        ({"REGION": "eu-west-1"}, 403, "eu-west-1", False),
        ({"REGION": "eu-west-1"}, 400, "af-south-1", True),
        ({"ENDPOINT_URL": "http://127.0.0.1:9000"}, 200, "elsewhere", False),
    ],
)
def test_a_server_refuses_a_region_other_than_the_buckets(bucket, tmp_path, variables, status, region, refused):
    def answer(request, **_):
        body = HTTPResponse(BytesIO(), preload_content=False)
        return AWSResponse(request.url, status, {"x-amz-bucket-region": region}, body)

    with pytest.raises(InputError, match=f"set AWS_REGION={region}") if refused else nullcontext():
        check_cdn(Location(tmp_path), bucket("models", variables, answer))


def test_a_bucket_that_cannot_be_asked_keeps_no_server_from_starting(bucket, tmp_path):
    def answer(**_):
        raise NoCredentialsError

    with TestCase().assertLogs("shrinkship_registry.storage.bucket") as logged:
        check_cdn(Location(tmp_path), bucket("models", {}, answer))
    assert "cannot check the bucket's region" in logged.output[0]
