"""Where a tracker or a worker listens."""

from typing import NamedTuple

from convsmith.core.errors import ArgumentError


class Address(NamedTuple):
    host: str
    port: int

    @staticmethod
    def parse(text: object) -> "Address":
        host, _, port = str(text).rpartition(":")
        if not host or not port.isdecimal() or not 0 < int(port) < 65536:
            raise ArgumentError(f"tracker is {text!r}; expected HOST:PORT")
        return Address(host.strip("[]"), int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
