"""Asks for a page with the user's headers, then looks whether a stranger gets that answer."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from cachectl.edge import front
from cachectl.edge.asking import MOST_BYTES, Answer, Asker, condition
from cachectl.edge.page import Effect, HeaderTrial
from cachectl.edge.reply import Reply
from cachectl.servers.http import Header


class Trial:
    """`marks` gives the mark of each next URL, so that no answer is an earlier one's copy.

    `caution` is added to the user's headers.
    """

    def __init__(
        self,
        asker: Asker,
        headers: Sequence[Header],
        marks: Callable[[], str | None],
        caution: Sequence[Header],
    ) -> None:
        self._asker, self._headers, self._marks, self._caution = asker, headers, marks, caution
        self._names = list(dict.fromkeys(name.lower() for name, _ in headers))

    async def run(self, before: Sequence[Answer]) -> HeaderTrial:
        """`before` is what strangers just got. One more comes between the user's requests, so that
        the time of day makes no difference.
        """
        mark = self._marks()
        first = await self._asker.get(*self._caution, *self._headers, mark=mark)
        after = await self._asker.get(mark=mark)
        usual = [*before, await self._asker.get(mark=self._marks())]
        if _spread(before[-1], first, usual[-1]):
            return HeaderTrial(
                [first.reply], "differs", self._names, page_came_back=True, at_every_url=True
            )
        own = [first, await self._as_user(self._names)]
        if _effect(usual, own) == "differs":
            # Two in a row, since servers that take turns can each sign their pages.
            own.append(await self._as_user(self._names))
        cookies = front.own_cookies(first.reply) & front.own_cookies(after.reply)
        trial = HeaderTrial(
            [each.reply for each in own],
            _effect(usual, own),
            self._names,
            cookie_came_back=bool(cookies.difference(*(front.own_cookies(a.reply) for a in usual))),
        )
        if trial.effect != "differs":
            return trial
        names, alone = await self._deciding(usual, own)
        telling = _only_in(own, usual)
        came_back = after.content == first.content or bool(telling and telling <= after.words)
        got_304 = False
        if asked := condition(first.reply):
            got_304 = (await self._asker.get(asked, mark=self._marks())).reply.status == 304
        return replace(trial, names=names, alone=alone, page_came_back=came_back, got_304=got_304)

    async def _as_user(self, names: Sequence[str]) -> Answer:
        headers = [each for each in self._headers if each[0].lower() in names]
        return await self._asker.get(*self._caution, *headers, mark=self._marks())

    async def _deciding(
        self, usual: Sequence[Answer], own: Sequence[Answer]
    ) -> tuple[list[str], dict[str, Reply]]:
        """Two logins can stand in for each other, and one can need another header."""
        if len(self._names) == 1:
            return self._names, {}
        names, alone = [], {}
        for name in self._names:
            answer = await self._as_user([name])
            if _effect(usual, [answer]) == "differs":
                names.append(name)
                alone[name] = answer.reply
                continue
            without = await self._as_user([each for each in self._names if each != name])
            if _effect(own, [without]) == "differs":
                names.append(name)
        return names or self._names, alone


def _spread(before: Answer, own: Answer, later: Answer) -> bool:
    """Whether the user's page has taken the place of the strangers', at another URL too.

    A page that merely changed in that moment keeps its status and its directives.
    """
    if later.content != own.content or own.content == before.content or own.reply.status >= 400:
        return False
    if front.is_hit(own.reply):
        return False
    was, now = ((each.reply.status, each.reply.get("cache-control")) for each in (before, later))
    return was != now or front.is_hit(later.reply) or front.are_one_copy(own.reply, later.reply)


def _only_in(these: Sequence[Answer], those: Sequence[Answer]) -> set[bytes]:
    always = set.intersection(*(each.words for each in these))
    return always.difference(*(each.words for each in those))


def _effect(usual: Sequence[Answer], others: Sequence[Answer]) -> Effect:
    """On a page with a clock or a nonce, only a word that is always on one side counts."""
    contents = {each.content for each in usual}
    whole = all(each.whole for each in (*usual, *others))
    if len(contents) == 1 and any(each.content in contents for each in others):
        return "same" if whole else "cut short"
    if len(contents) == 1 and whole:
        return "differs"
    telling = _only_in(usual, others) or (len(others) > 1 and _only_in(others, usual))
    cut_by_time = any(
        not each.whole and len(each.content) < MOST_BYTES for each in (*usual, *others)
    )
    if telling and not cut_by_time:
        return "differs"
    return "unsteady" if whole else "cut short"
