import pytest

from cachectl.protocol.address import parse_url
from cachectl.servers.link import Link
from cachectl.servers.scan import scan
from cachectl.servers.throttle import Throttle
from tests.support import calls, fill, numbered


@pytest.mark.parametrize(
    ("round_trip_s", "match", "fewest_calls", "most_calls"),
    [(0.03, b"rare:*", 10, 20), (0.03, b"*", 40, 50), (0, b"rare:*", 40, 50)],
)
def test_only_a_distant_server_with_few_matches_gets_larger_calls(
    server, round_trip_s, match, fewest_calls, most_calls
):
    client, address = server.client(), parse_url(server.url)
    fill(client, [*numbered("common:%d", 40_000), *numbered("rare:%d", 20)])
    link = Link(address.endpoints[0], address, 30)
    pages = list(scan(link, Throttle(1, round_trip_s), match))
    link.close()
    assert sum(map(len, pages)) == len(client.keys(match))
    assert fewest_calls <= calls(client, "scan") <= most_calls
