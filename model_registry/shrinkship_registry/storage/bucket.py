"""Files by their SHA-256, in an S3 bucket."""

import base64
import errno
import hashlib
import logging
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, cast

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from shrinkship_bridge.errors import InputError, TrustError
from shrinkship_bridge.protocol.basics import File
from shrinkship_registry.files import ABANDONED_S, check_hash, save_verified, scratch_folder
from shrinkship_registry.storage.blobs import FOR_EVER, SHA256, Blobs, StorageError, checked_name, damaged, missing

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

# S3 takes up to 10,000 parts, each but the last of at least 5 MiB. So a file may have 78 GiB.
PART_BYTES, MAX_PARTS = 8 * 2**20, 10_000
URL_LIFE_S = 3600

_CONFIG = Config(
    connect_timeout=3,
    read_timeout=60,
    retries={"mode": "standard", "total_max_attempts": 3},
    tcp_keepalive=True,
    max_pool_connections=16,
    signature_version="s3v4",  # or presigned URLs get the old kind of signature, which new buckets refuse
    # Not every store knows the checksums that boto3 adds by default. All of them check a Content-MD5.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
)
_AMAZONS_ENDPOINT = Config(ignore_configured_endpoint_urls=True)  # type: ignore[call-arg]  # the stubs lack it


def open_bucket(url: str) -> tuple["BucketBlobs", "BucketBlobs"]:
    """The public and the private files under s3://bucket/prefix. This sends no request to the bucket."""
    bucket, _, prefix = f"{url}/".removeprefix("s3://").partition("/")
    try:
        # Amazon's other tools prefer AWS_REGION, and boto3 reads only AWS_DEFAULT_REGION and the profile.
        session = boto3.Session(region_name=os.environ.get("AWS_REGION") or None)
        client = session.client("s3", config=_CONFIG)
        at_amazon = client.meta.endpoint_url == session.client("s3", config=_AMAZONS_ENDPOINT).meta.endpoint_url
        if at_amazon and _addressing_style(client) == "auto":
            # Otherwise boto3 presigns for the global host, which serves no region that opened after March 2019.
            client = session.client("s3", config=_CONFIG.merge(Config(s3={"addressing_style": "virtual"})))
    except (BotoCoreError, ValueError) as error:
        raise InputError(f"the settings for S3 are not valid: {error}") from error
    return (
        BucketBlobs(client, bucket, f"{prefix}public/", True, at_amazon),
        BucketBlobs(client, bucket, f"{prefix}private/", False, at_amazon),
    )


def _addressing_style(client: "S3Client") -> str:
    settings = getattr(client.meta.config, "s3", None) or {}
    return str(settings.get("addressing_style", "auto"))


class BucketBlobs(Blobs):
    def __init__(self, client: "S3Client", bucket: str, prefix: str, public: bool, at_amazon: bool) -> None:
        self.client, self.bucket, self.prefix, self.public = client, bucket, prefix, public
        self._at_amazon = at_amazon

    def put(self, stream: IO[bytes], sha256: str) -> None:
        where, part = self._where(sha256), _read_part(stream)
        about: dict[str, Any] = {
            "ContentType": "application/octet-stream",
            "CacheControl": FOR_EVER if self.public else "private, no-store",
            "Metadata": {"sha256": sha256},
        }
        with self._failures():
            if len(part) < PART_BYTES:
                check_hash(hashlib.sha256(part).hexdigest(), sha256)
                self.client.put_object(**where, **about, Body=part, ContentMD5=_md5(part))
                return
            # Parts are no object until the upload is completed, so they go straight to their key, with no copy.
            begun = self.client.create_multipart_upload(**where, **about)
            upload: dict[str, Any] = where | {"UploadId": begun["UploadId"]}
            try:
                digest, parts = hashlib.sha256(), list[Any]()
                while part:
                    if len(parts) == MAX_PARTS:
                        raise InputError(f"a file in S3 may have at most {MAX_PARTS * PART_BYTES} bytes")
                    digest.update(part)
                    number = len(parts) + 1
                    sent = self.client.upload_part(**upload, PartNumber=number, Body=part, ContentMD5=_md5(part))
                    parts.append({"PartNumber": number, "ETag": sent["ETag"]})
                    part = _read_part(stream)
                check_hash(digest.hexdigest(), sha256)
                self.client.complete_multipart_upload(**upload, MultipartUpload={"Parts": parts})
            except BaseException:
                with suppress(BotoCoreError, ClientError):  # then it is left to `sweep`
                    self.client.abort_multipart_upload(**upload)
                raise

    @contextmanager
    def open(self, sha256: str) -> Iterator[IO[bytes]]:
        with self._failures():
            try:
                body = self.client.get_object(**self._where(sha256))["Body"]
            except self.client.exceptions.NoSuchKey as error:
                raise missing(sha256) from error
            with closing(body):
                yield cast(IO[bytes], body)

    def size(self, sha256: str) -> int | None:
        head = self._head(sha256)
        return head["ContentLength"] if head else None

    def files(self) -> Iterator[File]:
        with self._failures():
            for page in self.client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket, Prefix=self.prefix):
                for each in page.get("Contents", ()):
                    if SHA256.fullmatch(name := each["Key"].removeprefix(self.prefix)):
                        yield File(name, each["Size"])

    @contextmanager
    def on_disk(self, file: File) -> Iterator[Path]:
        with scratch_folder() as folder:
            try:
                with self.open(file.sha256) as stream:
                    save_verified(stream, file.sha256, folder / file.sha256)
            except TrustError as error:
                raise damaged(file) from error
            yield folder / file.sha256

    def sweep(self, older_than_s: float = ABANDONED_S) -> int:
        before = datetime.now(UTC) - timedelta(seconds=older_than_s)
        with self._failures():
            pages = self.client.get_paginator("list_multipart_uploads").paginate(Bucket=self.bucket, Prefix=self.prefix)
            uploads = [each for page in pages for each in page.get("Uploads", ())]
            removed = 0
            for each in uploads:
                upload: dict[str, Any] = {"Bucket": self.bucket, "Key": each["Key"], "UploadId": each["UploadId"]}
                with suppress(self.client.exceptions.NoSuchUpload):  # it ended, or another replica got there first
                    if (began := each.get("Initiated") or self._first_part_at(upload)) and began < before:
                        self.client.abort_multipart_upload(**upload)
                        removed += 1
        return removed

    def presigned_url(self, sha256: str) -> str | None:
        """Anyone who has this URL can read the file for an hour. Making it takes no request."""
        if not self.public:
            return None
        with self._failures():
            return self.client.generate_presigned_url("get_object", self._where(sha256), URL_LIFE_S)

    def check_presigning(self) -> None:
        """Refuse a wrong region. boto3 follows the redirect, so publishing would work while devices' links failed."""
        if not self._at_amazon:
            return
        try:
            headers = self.client.head_bucket(Bucket=self.bucket)["ResponseMetadata"]["HTTPHeaders"]
        except ClientError as error:  # a refusal names the region too
            headers = error.response["ResponseMetadata"]["HTTPHeaders"]
        except BotoCoreError as error:
            logging.getLogger(__name__).warning("cannot check the bucket's region: %s", type(error).__name__)
            return
        signed_for = self.client.meta.region_name.replace("aws-global", "us-east-1")
        if (region := headers.get("x-amz-bucket-region", signed_for)) != signed_for:
            raise InputError(
                f"the bucket {self.bucket} is in {region}, and devices would get links for {signed_for}: "
                f"set AWS_REGION={region}"
            )

    def _first_part_at(self, upload: dict[str, Any]) -> datetime | None:
        """When an upload's first part arrived, for a store such as SeaweedFS that does not say when it began."""
        parts = self.client.list_parts(**upload, MaxParts=1).get("Parts")
        return parts[0]["LastModified"] if parts else None

    def _as_verified(self, file: File) -> bool:
        # An object cannot be changed, only replaced, and whatever replaces it has metadata of its own.
        head = self._head(file.sha256)
        marks = {name.lower(): value for name, value in head["Metadata"].items()} if head else {}
        return marks.get("sha256") == file.sha256 and head["ContentLength"] == file.size

    def _head(self, sha256: str) -> Any:
        with self._failures():
            try:
                return self.client.head_object(**self._where(sha256))
            except ClientError as error:
                if error.response["ResponseMetadata"]["HTTPStatusCode"] != 404:
                    raise
        return None

    def _where(self, sha256: str) -> dict[str, Any]:
        return {"Bucket": self.bucket, "Key": self.prefix + checked_name(sha256)}

    @contextmanager
    def _failures(self) -> Iterator[None]:
        """S3's own messages can quote a key's id or a signature, so only the kind of failure is passed on."""
        place = f"s3://{self.bucket}/{self.prefix}"
        try:
            yield
        except ClientError as error:
            raise StorageError(errno.EIO, f"S3 answered {error.response['Error'].get('Code')}", place) from None
        except BotoCoreError as error:
            raise StorageError(errno.EIO, f"S3 failed with {type(error).__name__}", place) from None


def _read_part(stream: IO[bytes]) -> bytes:
    """A socket may give less than is asked for, and a short part must mean the end."""
    chunks, left = [], PART_BYTES
    while left and (chunk := stream.read(min(left, 1 << 20))):
        chunks.append(chunk)
        left -= len(chunk)
    return b"".join(chunks)


def _md5(data: bytes) -> str:
    return base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()
