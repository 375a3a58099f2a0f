import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cachectl.config import DeclaredFamily
from cachectl.keynames import globs
from cachectl.keynames.frameworks import conventions
from cachectl.keynames.masking import mask
from cachectl.keynames.shapes import pattern_of, shape_of, to_pattern
from cachectl.keyspace.classify import named_family, role_of
from cachectl.keyspace.families import MAX_FAMILIES, FamilyIndex, OwnRoles, group_names
from tests.keyspace.keyspaces import STYLES, Names, make_keys


def classify(keys, declared=()):
    return group_names([key if isinstance(key, bytes) else key.encode() for key in keys], declared)


def patterns(keys):
    return {family.pattern for family in classify(keys)}


@pytest.fixture
def sizes(monkeypatch):
    """The number of slots at each regrouping, when there are most."""
    seen, regroup = [], FamilyIndex.regroup

    def spy(self, keys_by_slot, **options):
        seen.append(len(keys_by_slot))
        return regroup(self, keys_by_slot, **options)

    monkeypatch.setattr(FamilyIndex, "regroup", spy)
    return seen


@pytest.mark.parametrize("count", [25, 300, 3000])
@pytest.mark.parametrize("seed", [1, 2])
def test_a_mixed_keyspace_gives_one_row_for_each_style(count, seed):
    keys = make_keys(count, seed=seed)
    found = classify(keys)
    wrong = [
        (key, family)
        for (key, pattern), family in zip(keys.items(), found, strict=True)
        if (family.pattern, family.kind) != (pattern, STYLES[pattern][0])
    ]
    assert len(wrong) <= len(keys) / 400, wrong[:5]
    assert len(set(found)) <= len(STYLES) + 1


def test_free_text_and_uuids_make_two_families_in_bounded_memory(sizes):
    names = Names(3)
    keys = [*make_keys(100_000, ["search:*", "celery-task-meta-*"])]
    keys += [f"search:{word}" for word in ("lock", "door lock", "re: hello", "a:b", "queue")]
    keys += [f"search:{names.word()}: {names.word()}" for _ in range(500)]
    assert patterns(keys) == {"search:*", "celery-task-meta-*"}
    assert max(sizes) <= 3000


def test_names_with_no_structure_stay_bounded(sizes):
    names = Names(4)
    keys = [":".join(names.choices("abcdefg", k=9)) for _ in range(30_000)]
    assert len(patterns(keys)) <= MAX_FAMILIES
    assert max(sizes) <= 3000


def test_many_kinds_under_one_prefix_stay_apart():
    names = Names(5)
    kinds = {names.word() for _ in range(60)}
    keys = [f"app:{kind}:{number}" for kind in kinds for number in range(20)]
    assert patterns(keys) == {f"app:{kind}:*" for kind in kinds}


def test_named_tenants_and_locales_fold():
    names = Names(6)
    tenants = [names.word() for _ in range(30)]
    keys = [f"t:{t}:{kind}:{n}" for t in tenants for kind in ("item", "cart") for n in range(30)]
    keys += [
        f"page:{code}:{n}" for code in ["en", "de", "fr", "es", "it", "pt-BR"] for n in range(9)
    ]
    assert patterns(keys) == {"t:*:item:*", "t:*:cart:*", "page:*"}


def test_a_few_user_names_fold_but_one_users_parts_do_not():
    users = ["alice", "bob", "carol", "dave"]
    assert patterns(f"user:{name}:profile" for name in users) == {"user:*:profile"}
    parts = ["profile", "prefs", "cart", "orders", "feed", "lock"]
    assert patterns(f"user:1:{part}" for part in parts) == {f"user:*:{part}" for part in parts}


def test_a_digit_in_a_prefix_is_a_name_until_there_are_many():
    keys = [f"{prefix}:{n}" for prefix in ("hot", "hot2", "db1", "db2") for n in range(9)]
    keys += [f"shard{shard}:{n}" for shard in range(5) for n in range(9)]
    assert patterns(keys) == {"hot:*", "hot2:*", "db1:*", "db2:*", "shard*"}


def test_state_is_not_swallowed_by_a_crowd():
    names = Names(7)
    keys = [f"cache:{names.words('-')}" for _ in range(5000)] + ["cache:lock:1"]
    keys += [f"cache:product:{number}" for number in range(500)]
    assert patterns(keys) == {"cache:*", "cache:lock:*", "cache:product:*"}


@pytest.mark.parametrize("count", [250, 9000])
def test_locks_stand_out_of_names_but_not_of_slugs(count):
    names = Names(8)
    keys = [f":1:{names.word()}" for _ in range(count)] + [":1:import_lock"]
    keys += [f"{names.word()}_{names.word()}" for _ in range(count)] + ["celery", "cron_lock"]
    keys += [f"item:{names.words('-', 2)}" + "-lock" * (n % 10 == 0) for n in range(count)]
    keys += [f"post:{names.words('-', 2)}" for _ in range(count)] + ["post:best-lock-of-the-year"]
    names.shuffle(keys)
    state = {family.pattern for family in classify(keys) if family.kind == "state"}
    assert state == {":1:import_lock", "celery", "cron_lock", "item:*-lock"}


def test_tenants_with_one_kind_of_key_fold_but_kinds_with_one_shape_do_not():
    names = Names(9)
    words = {names.word() for _ in range(60)}
    assert patterns(f"{word}:invoice:{n}" for word in words for n in range(20)) == {"*:invoice:*"}
    assert len(patterns(f"{word}:id:{n}" for word in words for n in range(20))) == len(words)


@pytest.mark.parametrize(
    ("key", "pattern"),
    [
        ("token:sezomcpkcc", "token:*"),
        ("sess:abcdefghij:data", "sess:*:data"),
        ("token_zxcvbnmasd", "token_*"),
        ("spring:session:expirations:17", "spring:session:expirations:*"),
        ("user:ann@example.com_lock", "user:*_lock"),
        ("books::SimpleKey [42,en]~lock", "books::*~lock"),
        ("_kombu.binding_permanent.reports", "_kombu.binding*"),
        ("geo:-33.9,18.4", "geo:*"),
        ("dns:shop.example.com", "dns:*"),
        ("OrderService-FindAllByCustomerId-42", "OrderService-FindAllByCustomerId-*"),
    ],
)
def test_one_name_alone(key, pattern):
    assert pattern_of(key.encode()) == pattern


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        (
            "state",
            "product:42:lock locks:account:7 books~lock orderLock:5 _session_id:2::ab12cd34 "
            "spring:session:sessions:expires:7 queue:default queues schedule retry celery\x06\x163 "
            "mail\x06\x166 "
            "_kombu.binding.celery unacked bull:email:wait rq:job:7 rate:203.0.113.7 "
            ":1:throttle_user_42 "
            "ORDERLOCK:7 usersession:7 refreshtoken:7 denylist:7 login_attempts:7 order:id:seq "
            "LIMITS:LIMITER/203.0.113.7/login/10/1/minute jwt:blacklist:7 idempotency:9 reset:x1 "
            "laravel_unique_job:mail:3 redisson__timeout__set:{n} chord-unlock-7 cachectl:x",
        ),
        ("index", "zc:ti:69d_CAT_P zc:tags ns:\x01tags\x01product-42 laravel:7:standard_ref"),
        (
            "unknown",
            "clock:1 blocklist:1 url:5 product:1:tags obsession:4 preset:2 "
            "unlock:1 sherlock:1 release:1 "
            "books::42 tax:rate:5 schedule:team:4 :1:product:42 job:42",
        ),
    ],
)
def test_kinds(kind, keys):
    assert {key: classify([key])[0].kind for key in keys.split()} == dict.fromkeys(
        keys.split(), kind
    )


def test_the_config_overrides_grouping_and_kind():
    declared = [DeclaredFamily("user:1*", "state"), DeclaredFamily("sess:*", "cache")]
    found = classify(["user:12:a", "user:13:b", "user:2:a", "sess:1"], declared)
    assert [(family.pattern, family.kind) for family in found] == [
        ("user:1*", "state"),
        ("user:1*", "state"),
        ("user:*:a", "unknown"),
        ("sess:*", "cache"),
    ]


PIECES = [*"::::_-./*?[]\\{}@ 017aAfz\n\0", "lock", "sess", "user", "é", "://", "deadbeef" * 2]
NAMES = st.binary(max_size=30) | st.lists(st.sampled_from(PIECES), max_size=12).map(
    lambda pieces: "".join(pieces).encode()
)


@given(st.lists(NAMES, min_size=1, max_size=40, unique=True))
def test_every_key_matches_its_familys_pattern(keys):
    for key, family in zip(keys, classify(keys), strict=True):
        for pattern in (family.pattern, pattern_of(key)):
            assert pattern.isprintable()
            assert re.fullmatch(globs.to_regex(pattern), key), pattern
        assert mask(key).isprintable()


def test_a_huge_name_has_a_small_pattern():
    assert pattern_of(b"big:" + b"word " * 1_000_000) == "big:*"


@pytest.mark.parametrize(
    ("key", "shown"),
    [
        ("product:42:reviews", "product:42:reviews"),
        ("user:ann.lee@example.com:cart", "user:<email>:cart"),
        ("rl:203.0.113.7", "rl:<ip>"),
        ("rl:2001:db8::7", "rl:<ip>"),
        ("LIMITS:LIMITER/203.0.113.7/login", "LIMITS:LIMITER/<ip>/login"),
        ("sess:Zm9vYmFy-_x8Qk3LmNpQrStUvWxYz012", "sess:<hidden>"),
        ("otp:5550142", "otp:<hidden>"),
        ("reset:abcdefab", "reset:<hidden>"),
        ("sms:+15555550142", "sms:<hidden>"),
        ("ssn:123-45-6789", "ssn:<hidden>"),
        ("card:4111111111111111", "card:<hidden>"),
        ("x:0b9f2c1e-7d3a-4f6b-9c8d-1a2b3c4d5e6f", "x:<hidden>"),
        ("page:https://example.com/?key=abc", "page:<hidden>"),
        ("search:12 Mill Lane", "search:<hidden>"),
    ],
)
def test_masking(key, shown):
    assert mask(key.encode()) == shown


@pytest.mark.parametrize(
    ("style", "shown"),
    [
        ("sess:*", "sess:<hidden>"),
        ("upload_*", "upload_<hidden>"),
        ("basket*", "<hidden>"),  # the id runs on from its prefix
        ("user:email:*", "user:email:<email>"),
        ("rl:*", "rl:<ip>"),
        ("member:*:feed", "member:<hidden>:feed"),
        ("geo_*_weather", "geo_<hidden>_weather"),
    ],
)
def test_no_part_of_an_id_survives_masking(style, shown):
    keys = make_keys(2000, [style])
    assert {mask(key, style) for key in keys} - {"<hidden>"} <= {shown}
    assert mask(next(iter(keys)), style) == shown
    assert not any(key.decode()[-9:-1] in mask(key) for key in keys if style.endswith("*"))


@pytest.mark.parametrize(
    ("key", "pattern", "shown"),
    [
        ("user:bob:7", "user:*:*", "user:<hidden>:7"),
        ("user:7:profile", "user:*", "user:<hidden>"),
        ("daily:2026-12-31", "daily:*", "daily:<hidden>"),
        (":1:throttle_user_42", ":1:throttle_user_*", ":1:throttle_user_<hidden>"),
    ],
)
def test_masking_by_family(key, pattern, shown):
    assert mask(key.encode(), pattern) == shown


def test_idle_words_do_not_change_a_role():
    rng = random.Random(1)
    examples = [row.example.lower() for row in conventions()]
    telling = re.findall(
        "[a-z]+",
        " ".join(examples) + " rate limit api key oauth state next id tax syntax cachectl counter",
    )
    roles = set()
    for _ in range(5000):
        words = rng.choices(["tea", "cup", "red", rng.choice(telling), rng.choice(telling)], k=5)
        if rng.random() < 0.3:
            words[0] = re.sub("[^a-z]+", lambda gap: gap[0][0], rng.choice(examples)).strip("_:")
        name = "".join(word + rng.choice("::_-/") for word in words)[:-1].encode()
        other = re.sub(rb"tea|red", lambda _: rng.choice([b"7", b"Tea", b"a.b", b"tea"]), name)
        for shape in (shape_of(name), shape_of(other), rng.choice(examples).encode()):
            roles.add(role := named_family(to_pattern(shape)).role)
            assert role_of(globs.to_shape(to_pattern(shape))) is role, shape
        names = [
            name,
            other.replace(b"cup", rng.choice(["чай", "茶", "thé"]).encode()),
            b"\xd0" + name,
        ]
        together, alone = OwnRoles(), OwnRoles()
        together.expect(names)
        assert [together[each] for each in names] == [alone[each] for each in names], names
    assert len(roles) > 6


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("shop:GreenTeaPot", "unknown"),
        ("shop:BlockedClockMaker", "unknown"),
        ("shop:GreenTeaLock", "state"),
        ("shop:UserSession:Alice", "state"),
        ("shop:userRateLimit", "state"),
        ("lock:GreenTea", "state"),
    ],
)
def test_names_in_camel_case_keep_their_roles(name, kind):
    together = OwnRoles()
    together.expect([b"other:CamelCase", name.encode()])
    assert name.encode() in together
    assert together[name.encode()].kind == OwnRoles()[name.encode()].kind == kind


def test_names_of_words_that_came_early_join_the_rest():
    rng = random.Random(1)
    words = ["".join(rng.choices("bcdaeiou", k=6)) for _ in range(3000)]
    names = ["query:" + ":".join(rng.choices(words, k=6)) for _ in range(6000)]
    families = group_names([name.encode() for name in [*names, "query:a:b:c:d:lock"]])
    assert len({id(family) for family in families[:-1]}) == 1
    assert (families[0].pattern, families[-1].kind) == ("query:*", "state")


@pytest.mark.parametrize("joint", [":", "_", "/"])
def test_lists_of_words_make_one_family_and_hide_no_lock(sizes, joint):
    rng = random.Random(1)
    words = ["".join(rng.choices("bdfgmnptv", k=3)) + "a" for _ in range(500)]
    names = [f"query:{joint.join(rng.choices(words, k=6))}" for _ in range(8000)]
    locks = [f"{name}{joint}lock" for name in names[:20]]
    families = classify([*names, *locks])
    assert sum(family.pattern == "query:*" for family in families) > 7500
    assert {family.role.value for family in families[-20:]} == {"lock"}
    assert len(sizes) <= 4  # a name is not grouped again for each few thousand


def test_the_values_of_facets_are_ids():
    assert patterns(["search:brand=acme:size=m", "search:brand=zenith:size=42"]) == {
        "search:brand=*:size=*"
    }
    assert patterns(["job:kind=lock:of=mail", "feed:type=news"]) == {
        "job:kind=lock:of=*",
        "feed:type=news",
    }
