import socket
import ssl
from ipaddress import ip_address
from types import SimpleNamespace

import pytest
import trustme


@pytest.fixture
def zone(monkeypatch):
    """Stand in for DNS with a dictionary of names and their addresses."""
    names, real = {}, socket.getaddrinfo

    def getaddrinfo(host, *args, **options):
        try:
            ips = names.get(host) or [str(ip_address(host))]
        except ValueError:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known") from None
        return [record for ip in ips for record in real(ip, *args, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    return names


@pytest.fixture
def private_ca(tmp_path):
    """Give a CA's `file`, and a `server` context with its certificate for engine.test."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    server = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("engine.test").configure_cert(server)
    return SimpleNamespace(file=tmp_path / "ca.pem", server=server)
