"""`device.json`: all that an app needs to know about its server and publisher. None of it is secret."""

from msgspec import Struct

from shrinkship_bridge.protocol.basics import FORMAT, File, Name, Sha256


class DeviceConfig(Struct, frozen=True):
    """`trusted_keys` are P-256 public keys in PEM. `contracts` pins a contract's hash for each model."""

    server: str
    app_key: str
    trusted_keys: tuple[str, ...]
    contracts: dict[Name, Sha256]
    format: int = FORMAT

    @property
    def origin(self) -> str:
        """A hash that identifies the server: one set up afresh has another app key, and a copy has another URL."""
        return File.of_bytes(f"{self.server.rstrip('/').lower()} {self.app_key}".encode()).sha256
