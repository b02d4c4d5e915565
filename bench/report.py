"""Saved results as Markdown."""

import re
from collections.abc import Iterable, Sequence
from statistics import geometric_mean

from .cases import LIMIT, OURS, role_of
from .ratios import (
    LAYER_GROUPS,
    TITLES,
    Group,
    Row,
    contenders_of,
    fastest_peer,
    seconds_of,
    speed_up,
    time_ratio,
)
from .results import FAILED, MEASURED, OUT_OF_MEMORY, WRONG_ANSWER, Result, Run

_NOISY_SPREAD = 0.2
_LEGEND = (
    "Times are medians in milliseconds; ~ marks one whose interquartile range is over a fifth of it. "
    "The speed-up is over the fastest peer of each case, which is in bold. Memory is the peak in MiB, "
    "beyond the inputs and the prepared graph."
)


def report(run: Run, groups: dict[str, Group], *, all_memory: bool = False) -> str:
    parts = [_machines(run), _summary(groups), _LEGEND]
    for name, group in groups.items():
        parts += [f"### {TITLES.get(name, _text(name))}", _times(group)]
        if all_memory:
            parts.append(_memory(group))
    parts.append(_failures(groups))
    return "\n\n".join(filter(None, parts)) + "\n"


def comparison(before: Run, after: Run, groups: dict[str, Group]) -> str:
    """This package's times and memory in the cases of `groups` that `before` has too."""
    parts = ["Before:", _machines(before), "After:", _machines(after)]
    parts.append(
        "Times are in milliseconds. A gain is the time before over the time after; ~ is within noise."
    )
    header = ["case", "before", "after", "gain", "speed-up before", "after", "MiB before", "after"]
    for name, group in groups.items():
        lines, gains = [], []
        for case, new in group.items():
            old = before.cases.get(case, {})
            for peer in (peer for peer in new if peer in old and role_of(peer) in ("ours", "variant")):
                gain = ""
                if seconds_of(old, peer) and seconds_of(new, peer):
                    gains.append(old[peer].seconds / new[peer].seconds)
                    noise = old[peer].spread + new[peer].spread
                    gain = "~" * (abs(old[peer].seconds - new[peer].seconds) <= noise) + _ratio(gains[-1])
                label = _text(case.label if peer == OURS else f"{case.label} ({peer})")
                leads = [_ratio(speed_up(row)) if peer == OURS else "" for row in (old, new)]
                peaks = [_mebibytes(row[peer]) for row in (old, new)]
                lines.append([label, _time(old[peer]), _time(new[peer]), gain, *leads, *peaks])
        if len(gains) > 1:
            lines.append(["*geometric mean*", "", "", _ratio(geometric_mean(gains))])
        if lines:
            parts += [f"### {TITLES.get(name, _text(name))}", _table(header, lines)]
    return "\n\n".join(parts) + "\n"


def _machines(run: Run) -> str:
    return "\n\n".join(
        _text(f"{machine['hardware']}. ")
        + _text(", ".join(f"{name} {version}" for name, version in machine["versions"].items()))
        + f". {machine['date']}."
        for machine in run.machines
    )


def _summary(groups: dict[str, Group]) -> str:
    pooled = [name for name in LAYER_GROUPS if name in groups]
    if len(pooled) > 1:
        groups = {
            **groups,
            " + ".join(pooled): {c: row for name in pooled for c, row in groups[name].items()},
        }
    lines = []
    for name, group in groups.items():
        leads = {case: lead for case, row in group.items() if (lead := speed_up(row))}
        if leads:
            worst = min(leads, key=leads.__getitem__)
            count = str(len(group)) if len(leads) == len(group) else f"{len(leads)} of {len(group)}"
            mean, best = geometric_mean(leads.values()), max(leads.values())
            lines.append(
                [
                    _text(name),
                    count,
                    _ratio(mean),
                    _ratio(best),
                    f"{_ratio(leads[worst])} ({_text(worst.label)})",
                ]
            )
    return _table(["group", "cases", "speed-up, geometric mean", "best", "worst"], lines) if lines else ""


def _times(group: Group) -> str:
    peers = contenders_of(group)
    columns = {
        "case": [_text(case.label) for case in group],
        **{_name(peer): [_time_in(row, peer) for row in group.values()] for peer in peers},
        "speed-up": [_ratio(speed_up(row)) for row in group.values()],
        # Limits and variants are no rivals, so their ratio is stated as our cost.
        **{
            f"{OURS} ÷ {_name(peer)}": [_ratio(_inverse(time_ratio(row, peer))) for row in group.values()]
            for peer in peers
            if role_of(peer) in ("variant", "limit")
        },
        "rate": [_rate(row.get(OURS) or next(iter(row.values()))) for row in group.values()],
        "memory": [_mebibytes(row.get(OURS)) for row in group.values()],
        "fastest peer's": [_mebibytes(row.get(fastest_peer(row) or "")) for row in group.values()],
    }
    by_case = {_name(p): [time_ratio(row, p) for row in group.values()] for p in peers if p != OURS}
    by_case["speed-up"] = [speed_up(row) for row in group.values()]
    ratios = {name: known for name, values in by_case.items() if (known := list(filter(None, values)))}
    columns = {name: cells for name, cells in columns.items() if any(cells)}
    lines = [list(line) for line in zip(*columns.values(), strict=True)]
    if ratios and len(group) > 1:
        for title, reduce in ((f"*÷ {OURS}, geometric mean*", geometric_mean), ("*lowest*", min)):
            lines.append(
                [title, *(_ratio(reduce(ratios[c])) if c in ratios else "" for c in list(columns)[1:])]
            )
    return _table(list(columns), lines)


def _memory(group: Group) -> str:
    peers = [peer for peer in contenders_of(group) if role_of(peer) != "limit"]
    lines = [
        [_text(case.label), *(_mebibytes(row.get(peer)) for peer in peers)] for case, row in group.items()
    ]
    return _table(["memory, MiB", *map(_name, peers)], lines) if peers else ""


def _failures(groups: dict[str, Group]) -> str:
    lines = [
        _text(f"- {name}, {case.label}, {peer}: {result.note}")
        for name, group in groups.items()
        for case, row in group.items()
        for peer, result in row.items()
        if result.status in (WRONG_ANSWER, FAILED)
    ]
    return "\n".join(["### Failures", "", *lines]) if lines else ""


def _table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    rule = ["---", *["--:"] * (len(header) - 1)]
    padded = ([*line, *[""] * (len(header) - len(line))] for line in (header, rule, *lines))
    return "\n".join(f"| {' | '.join(line)} |" for line in padded)


def _text(text: str) -> str:
    """File names and error messages stay plain text on one line."""
    return re.sub(r"[\\`*|<>\[\]$&~]|\b_|_\b", r"\\\g<0>", re.sub(r"[\s\x00-\x1f]+", " ", text))


def _name(peer: str) -> str:
    return _text(peer.removeprefix(LIMIT).removeprefix(OURS + " "))


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _inverse(value: float | None) -> float | None:
    return 1 / value if value else None


def _ratio(value: float | None) -> str:
    return f"{_number(value)}x" if value else ""


def _time(result: Result) -> str:
    if result.status != MEASURED:
        return result.status
    return "~" * (result.spread > _NOISY_SPREAD * result.seconds) + _number(1e3 * result.seconds)


def _time_in(row: Row, peer: str) -> str:
    if peer not in row:
        return ""
    return f"**{_time(row[peer])}**" if peer == fastest_peer(row) else _time(row[peer])


def _mebibytes(result: Result | None) -> str:
    if result is None or result.peak_bytes is None:
        return result.status if result and result.status == OUT_OF_MEMORY else ""
    size = result.peak_bytes / 2**20
    return f"{size:,.0f}" if size >= 10 else f"{size:.1f}"


def _rate(result: Result) -> str:
    if not result.work or result.status != MEASURED:
        return ""
    rate = result.work / result.seconds
    power = max((power for power in range(5) if rate >= 1000**power), default=0)
    prefix = ("", "k", "M", "G", "T")[power]
    unit = f" {prefix}{result.unit}" if result.unit.isupper() else f"{prefix} {result.unit}"
    return f"{_number(rate / 1000**power)}{_text(unit)}/s"
