from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cachectl.errors import UsageError
from cachectl.protocol.address import Endpoint, RedisAddress, Tls, parse_url


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("redis://cache", RedisAddress((Endpoint("cache", 6379),))),
        (" REDIS://me:p@ss@[::1]:7/3\n", RedisAddress((Endpoint("::1", 7),), 3, "me", "p@ss")),
        ("unix:///run/r.sock?db=2", RedisAddress((Endpoint("/run/r.sock"),), 2)),
        (
            "rediss://cache:1/?ssl_cert_reqs=none",
            RedisAddress((Endpoint("cache", 1),), tls=Tls(insecure=True)),
        ),
        (
            "redis+sentinel://a:1,b/main/4",
            RedisAddress((Endpoint("a", 1), Endpoint("b", 26379)), 4, service="main"),
        ),
    ],
)
def test_urls(url, expected):
    assert parse_url(url) == expected


@pytest.mark.parametrize(
    "url",
    [
        ":hunter2@cache:6379",
        "http://:hunter2@cache",
        "redis://:hunter2@cache:99999",
        "redis://:hunter2@cache/zero",
        "redis://:hunter2/x@cache",
        "redis://:hunter2?x=y@cache",
        "redis+sentinel://:hunter2@cache",
        "unix://hunter2.sock",
    ],
)
def test_a_bad_url_is_refused_without_quoting_it(url):
    with pytest.raises(UsageError) as raised:
        parse_url(url)
    assert "hunter2" not in f"{raised.value} {raised.value.hint}"


@given(st.text(min_size=1), st.text(min_size=1), st.integers(0, 15))
def test_any_login_survives_and_the_password_is_never_shown(user, password, db):
    address = parse_url(f"rediss://{quote(user, safe='')}:{quote(password, safe='')}@h:1/{db}")
    assert (address.username, address.password) == (user, password)
    assert parse_url(str(address)) == RedisAddress(address.endpoints, db, user, None, Tls())
    assert "password" not in repr(address).replace(repr(user), "")
