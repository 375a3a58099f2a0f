"""The program that wrote samples/library-0.2.0.json. Its names are part of what it stored."""

import dataclasses
import datetime
import enum
import zoneinfo

from cachectl.client import Cache


@dataclasses.dataclass
class Order:
    id: int
    placed: datetime.datetime
    lines: tuple[str, ...]


@dataclasses.dataclass
class Page:
    number: int
    size: int = 20


class Missing(LookupError): ...


Plan = enum.Enum("Plan", "FREE PAID")
ORDER = Order(7, datetime.datetime(2026, 5, 1, tzinfo=zoneinfo.ZoneInfo("Europe/Oslo")), ("tea",))
cache = Cache("redis://127.0.0.1:1")  # for `override`
loads = []


@cache.cached("order:{id}", ttl=900, tags=["orders", "order:{id}"], not_found=Missing)
def order(id: int) -> Order:
    loads.append(id)
    if id != ORDER.id:
        raise Missing(id)
    return ORDER


@cache.cached("orders:{plan}:{page}:{text}", ttl=900)
def orders(plan: Plan, page: Page, text: str):
    loads.append(page)
    return (page.number, {"text": text})


@cache.cached("total:{ids}", ttl=900, name="total")
def total(ids: list[int]) -> int:
    loads.append(ids)
    return sum(ids)


@dataclasses.dataclass
class Shop:
    currency: str

    @cache.cached("price:{self.currency}:{id}", ttl=900)
    def price(self, id: int) -> str:
        loads.append(id)
        return f"10 {self.currency}"


def call_each():
    try:
        order(8)
    except Missing as error:
        missing = error.args
    found = [order(7), missing, orders(Plan.PAID, Page(2), "a:b"), total([1, 2])]
    return [*found, Shop("EUR").price(7)]
