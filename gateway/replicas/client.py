"""GET requests to one replica, with every failure turned into a sentence."""

import errno
import os
import ssl
from enum import Enum, auto

import aiohttp
from yarl import URL

from gateway.replicas.address import authority
from gateway.replicas.probing import Endpoint

MOST_BODY_BYTES = 16 * 2**20
_UNREACHABLE = (errno.ECONNREFUSED, errno.EHOSTUNREACH, errno.ENETUNREACH)


class Trouble(Enum):
    CLOSED = auto()  # No new request could succeed.
    UNREADY = auto()  # It says that it wants no requests.
    SILENT = auto()  # It may only be busy.


class ProbeError(Exception):
    def __init__(self, sentence: str, trouble: Trouble = Trouble.SILENT) -> None:
        super().__init__(sentence)
        self.trouble = trouble


class Client:
    def __init__(self, endpoint: Endpoint, timeout_s: float) -> None:
        self._endpoint = endpoint
        self._timeout_s = timeout_s
        scheme = "https" if endpoint.tls else "http"
        self._base = f"{scheme}://{authority(endpoint.host, endpoint.port)}{endpoint.path_prefix}"
        self._session: aiohttp.ClientSession | None = None

    async def get(self, path: str) -> tuple[int, bytes]:
        self._session = self._session or self._open()
        try:
            async with self._session.get(
                URL(self._base + path, encoded=True),
                allow_redirects=False,  # A redirect would carry the key to another host.
                server_hostname=self._endpoint.server_hostname,
            ) as response:
                body = bytearray()
                while chunk := await response.content.readany():
                    body += chunk
                    if len(body) > MOST_BODY_BYTES:
                        raise ProbeError(f"Its {path} is larger than {MOST_BODY_BYTES >> 20} MiB.")
                return response.status, bytes(body)
        except TimeoutError:
            raise ProbeError(f"It did not answer {path} in {self._timeout_s:g} s.") from None
        except (aiohttp.ClientError, OSError) as error:
            raise _explain(error, path) from None

    async def close(self) -> None:
        """Hang up. A later request connects afresh, and so looks the host up again."""
        session, self._session = self._session, None
        if session:
            await session.close()

    def _open(self) -> aiohttp.ClientSession:
        headers = {"Host": self._endpoint.host_header, "Accept-Encoding": "identity"}
        if self._endpoint.authorization:
            headers["Authorization"] = self._endpoint.authorization
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                ssl=self._endpoint.tls or True,
                use_dns_cache=False,
                keepalive_timeout=4,  # Engines hang up after 5 s.
            ),
            headers=headers,
            timeout=aiohttp.ClientTimeout(total=self._timeout_s),
            cookie_jar=aiohttp.DummyCookieJar(),
        )


def _explain(error: Exception, path: str) -> ProbeError:
    match error:
        case aiohttp.ClientConnectorCertificateError(
            certificate_error=ssl.SSLCertVerificationError(verify_message=reason)
        ):
            return ProbeError(
                f"Its certificate was not accepted ({reason.rstrip('.')}). It must name the URL's "
                "host, and a private CA goes in KNEEGATE_UPSTREAM_CA_FILE.",
                Trouble.CLOSED,
            )
        case aiohttp.ClientSSLError():
            return ProbeError("The TLS handshake failed. Should the URL be http://?")
        case aiohttp.ClientConnectorDNSError():
            return ProbeError("Its host name does not resolve.")
        case OSError(errno=int(number)) if number in _UNREACHABLE:
            return ProbeError(f"{os.strerror(number)}. Is the engine running?", Trouble.CLOSED)
        case aiohttp.ClientConnectorError(errno=int(number)):
            return ProbeError(f"Could not connect: {os.strerror(number)}.")
    return ProbeError(f"It gave no valid HTTP answer to {path}. Are the scheme and port right?")
