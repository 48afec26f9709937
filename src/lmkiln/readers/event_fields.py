"""The usual names of the user, the item and the time in an event table."""

import re
from collections.abc import Iterable, Sequence

# The likeliest first.
_USERS = (
    *("user", "u", "customer", "cust", "visitor", "reviewer", "member", "client", "account"),
    *("buyer", "shopper", "viewer", "listener", "player", "用户", "会员", "客户", "session"),
)
_ITEMS = (
    *("item", "i", "product", "prod", "sku", "asin", "parentasin", "stock", "goods", "movie"),
    *("film", "article", "track", "song", "video", "book", "isbn", "game", "anime", "business"),
    *("course", "listing", "artist", "商品", "物品", "产品", "电影"),
)
_ENDINGS = "id", "uuid", "idx", "key", "code", "no", "number", "编号", "", "name", "名", "名称"
_TIMES = (
    *("timestamp", "eventtimestamp", "eventtime", "datetime", "ts", "unixtime", "unixreviewtime"),
    *("time", "date", "t", "tdat", "when", "时间戳", "时间", "日期"),
)
_LIKE_A_TIME = re.compile(r"(?i)time|date|stamp|epoch|时间|日期|[\s_](at|on|ts)$|(?-i:[a-z]At$)")


def _bare(name: str) -> str:
    """RecBole's files give a type after a colon."""
    return re.sub(r"[\W_]+", "", str(name).partition(":")[0].casefold())


def _first(usual: Iterable[str], names: Iterable[str]) -> str | None:
    spelt = {_bare(name): name for name in names}
    return next((spelt[name] for name in usual if name in spelt), None)


def _ids(stems: Sequence[str]) -> list[str]:
    """A single letter is a name only in uid and iid."""
    return [stem + end for stem in stems for end in _ENDINGS if len(stem) > 1 or end == "id"]


_USER_NAMES, _ITEM_NAMES = _ids(_USERS), _ids(_ITEMS)


def user_in(names: Iterable[str]) -> str | None:
    return _first(_USER_NAMES, names)


def item_in(names: Iterable[str]) -> str | None:
    return _first(_ITEM_NAMES, names)


def times_in(names: Sequence[str]) -> list[str]:
    """The usual ones, the likeliest first; then others that could be a time."""
    usual = [name for time in _TIMES if (name := _first([time], names))]
    return [*usual, *(x for x in names if x not in usual and _LIKE_A_TIME.search(x))]


def is_usual_time(name: str) -> bool:
    return _bare(name) in _TIMES
