"""What must stay the same when a later version adds a field."""

import hashlib
import json

import msgspec
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from securesystemslib.dsse import Envelope

from shrinkship_bridge.protocol import signatures as trust
from shrinkship_bridge.protocol.basics import content_hash
from shrinkship_bridge.protocol.contract import Contract, TensorSpec
from shrinkship_registry.records import FamilyRecord


class LaterRecord(FamilyRecord, frozen=True, kw_only=True):
    licence: str = ""
    labels: dict[str, str] = msgspec.field(default_factory=dict)
    format: int = 2


def test_a_contracts_hash_is_that_of_its_documented_text():
    contract = Contract(
        (TensorSpec("é", "float32", (1, 2), low=0, high=1e16),), (TensorSpec("y", "bool", (), low=1e-5),)
    )
    text = (
        '{"inputs":[{"dtype":"float32","high":1e+16,"low":0.0,"name":"é","shape":[1,2]}],'
        '"outputs":[{"dtype":"bool","low":1e-05,"name":"y","shape":[]}]}'
    )
    assert contract.hash == hashlib.sha256(text.encode()).hexdigest()


def test_a_familys_hash_changes_only_if_a_new_field_is_used(old, expected):
    later = msgspec.json.decode((old / "family/family.json").read_bytes(), type=LaterRecord)
    assert content_hash(later) == expected["family"]
    assert content_hash(msgspec.structs.replace(later, licence="MIT")) != expected["family"]


def test_a_manifest_with_a_field_unknown_here_can_be_signed_again(old):
    envelope = Envelope.from_dict(json.loads((old / "manifest.json").read_bytes()))
    envelope.payload = json.dumps(json.loads(envelope.payload) | {"later": 1}).encode()
    key = ec.generate_private_key(ec.SECP256R1())
    signed = trust.add_signatures(json.dumps(envelope.to_dict()).encode(), [key])
    assert Envelope.from_dict(json.loads(signed)).payload == envelope.payload
    pem = key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo).decode()
    assert trust.verify(signed, [pem]).release == 2
