import pytest

from cachectl.protocol.address import parse_url
from cachectl.protocol.faults import ConnectionFault
from cachectl.servers.link import pack
from cachectl.servers.topology import connect


def test_a_broken_tls_connection_does_not_take_another_with_it(sandbox):
    """It did with OpenSSL 3.4 and later, which `make test-versions` has."""
    server = sandbox.redis(tls=True)
    with connect(parse_url(f"{server.url}?ssl_ca_certs={sandbox.certificates.ca}")) as deployment:
        (node,) = deployment.nodes
        broken = node.open_link()
        node.link.call("CLIENT", "KILL", "ID", broken.call("CLIENT", "ID"))
        with pytest.raises(ConnectionFault):
            broken.send(pack("PING") * 2_000_000)
        assert node.link.call("BLPOP", "nothing", 0.05) is None
