import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from shrinkship_bridge.protocol.signatures import sign
from shrinkship_registry import publishing
from shrinkship_registry.admin.releases import Draft, Publication
from shrinkship_registry.registry import Registry
from tests.servers import location_of


@pytest.fixture
def registry(tmp_path):
    registry = Registry.open(location_of(tmp_path / "home"), patch_releases=2)
    yield registry
    registry.close()


@pytest.fixture
def publish(registry):
    key = ec.generate_private_key(ec.SECP256R1())

    def publish(family, *, upload=True, keys=(key,), signed_as=None, bundled=False, new_contract=False):
        """As the client of 0.1.0 does, which signs the family's own contract."""
        draft = Draft(family.record, new_contract)
        plan = publishing.plan(registry, "m", draft)
        for file in plan.missing if upload else ():
            registry.private.put_bytes(family.paths[file.sha256].read_bytes())
        manifest = signed_as or family.record.manifest("m", plan.release, 0)
        return publishing.publish(registry, "m", Publication(draft, sign(manifest, keys), bundled), "tester")

    return publish
