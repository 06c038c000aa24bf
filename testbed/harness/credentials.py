"""What a caller shows, in the forms that the HTTP and gRPC clients take."""

import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc


@dataclass(frozen=True)
class KeyPair:
    """Two PEM files. The certificate's may hold a chain."""

    certificate: Path
    key: Path


@dataclass(frozen=True)
class Credentials:
    token: str | None = None
    ca: Path | None = None  # With it, the caller speaks TLS and trusts this CA alone.
    pair: KeyPair | None = None

    @property
    def headers(self) -> dict[str, str]:
        return {} if self.token is None else {"authorization": f"Bearer {self.token}"}

    def for_http(self) -> ssl.SSLContext:
        context = ssl.create_default_context(cafile=self.ca)
        if self.pair is not None:
            context.load_cert_chain(self.pair.certificate, self.pair.key)
        return context

    def for_grpc(self) -> Any:
        own = (self.pair.key, self.pair.certificate) if self.pair else ()
        return grpc.ssl_channel_credentials(*(x and x.read_bytes() for x in (self.ca, *own)))


NOBODY = Credentials()
