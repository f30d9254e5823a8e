"""A comparison as one web page, with no script and nothing to fetch."""

from __future__ import annotations

import html
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Callable

from dist_repro.diff.report import Report
from dist_repro.errors import name_ranks
from dist_repro.storage.paths import folder_at
from dist_repro.trace import lines
from dist_repro.trace.segments import History

_WIDTH, _LEFT, _RIGHT = 900, 80, 20
_ROW, _MAX_ROWS, _PLOT = 18, 48, 170
_MAX_POINTS, _MAX_CURVES = 1000, 24

Points = list[tuple[int, float]]

_STYLE = """
:root { color-scheme: light dark; --same: #9cc9b4; --apart: #f0b39a; --mark: #c62f0e; --a: #1f6fc4; --b: #e08a00; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 900px; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.6rem; } h2 { font-size: 1.15rem; margin: 2rem 0 .3rem; } h3 { font-size: 1rem; margin: 1rem 0 0; }
h3, td, p { overflow-wrap: anywhere; }
table { border-collapse: collapse; width: 100%; }
th, td { text-align: left; vertical-align: top; padding: .3rem 1rem .3rem 0; border-bottom: 1px solid #8884; }
th { white-space: nowrap; }
svg { width: 100%; } text { font-size: 12px; fill: currentColor; }
polyline { fill: none; stroke-width: 1.6; stroke-linejoin: round; }
.same { fill: var(--same); } .apart { fill: var(--apart); } .first { fill: var(--mark); } .none { fill: #8882; }
.axis { stroke: #8886; } .mark { stroke: var(--mark); stroke-dasharray: 4 3; }
.a { stroke: var(--a); fill: var(--a); } .b { stroke: var(--b); fill: var(--b); }
polyline.a, polyline.b { fill: none; } polyline.b { stroke-dasharray: 5 3; }
.key { display: inline-block; width: .8em; height: .8em; margin: 0 .35em 0 1em; } .key:first-child { margin-left: 0; }
"""


def _text(value: object) -> str:
    return html.escape(str(value))


def _table(rows: Iterable[Sequence[object]], headings: Sequence[str] = ()) -> str:
    """Without headings, each row's first cell is its heading."""

    def cells(row: Sequence[object], heads: int) -> str:
        tags = ["th"] * heads + ["td"] * len(row)
        return "<tr>" + "".join(f"<{tag}>{_text(cell)}</{tag}>" for tag, cell in zip(tags, row)) + "</tr>"

    top = cells(headings, len(headings)) if headings else ""
    return f"<table>{top}{''.join(cells(row, not headings) for row in rows)}</table>"


def _legend(**labels: str) -> str:
    keys = (f'<span class="key" style="background: var(--{colour})"></span>{label}' for colour, label in labels.items())
    return f"<p>{''.join(keys)}</p>"


class _Curve:
    """The points of one plot. It keeps every nth, and doubles n when it is full."""

    def __init__(self) -> None:
        self.points: Points = []
        self._stride, self._seen = 1, 0

    def add(self, step: int, value: float) -> None:
        if self._seen % self._stride == 0:
            self.points.append((step, value))
            if len(self.points) == _MAX_POINTS:
                self.points, self._stride = self.points[::2], 2 * self._stride
        self._seen += 1


def _logged(history: History) -> Iterator[tuple[int, lines.Values]]:
    """The logged values by step. Of a long trace, only evenly spaced lines are parsed."""
    stride = sum(1 for _ in history.steps()) // 20_000 | 1
    for step, line in history.steps():
        if step % stride == 0:
            yield step, lines.parse_step(step, line)["logged"]
    for step, record in history.events():
        yield step, record.get("between", {})


def _curves(history: History) -> dict[str, Points]:
    """Return a run's logged numbers, thinned out for a plot."""
    found: dict[str, _Curve] = {}
    for step, values in _logged(history):
        for name, value in values.items():
            if type(value) in (int, float) and math.isfinite(value) and (name in found or len(found) < _MAX_CURVES):
                found.setdefault(name, _Curve()).add(step, value)
    return {name: sorted(curve.points) for name, curve in found.items()}


class _Chart:
    """Steps from `start` up to `end` run from left to right."""

    def __init__(self, start: int, end: int, marked: int | None) -> None:
        self.start, self.end, self._marked = start, end, marked

    def x(self, step: float) -> float:
        return round(_LEFT + (step - self.start) / (self.end - self.start) * (_WIDTH - _LEFT - _RIGHT), 1)

    def bar(self, style: str, start: int, end: int, y: int) -> str:
        if end <= start:
            return ""
        width = max(self.x(end) - self.x(start), 3 if style == "first" else 0.5)
        return f'<rect class="{style}" x="{self.x(start)}" y="{y}" width="{width:.1f}" height="{_ROW - 3}"/>'

    def draw(self, title: str, height: int, shapes: Iterable[str]) -> str:
        ticks = sorted({self.start + (self.end - 1 - self.start) * part // 5 for part in range(6)})
        axis = [f'<text x="{self.x(s + 0.5)}" y="{height + 18}" text-anchor="middle">{s:,}</text>' for s in ticks]
        axis.append(f'<line class="axis" x1="{_LEFT}" x2="{_WIDTH - _RIGHT}" y1="{height + 2}" y2="{height + 2}"/>')
        axis.append(_label("step", height + 18))
        if self._marked is not None:
            x = self.x(self._marked + 0.5)
            axis.append(f'<line class="mark" x1="{x}" x2="{x}" y1="0" y2="{height + 2}"/>')
        body = "".join([*shapes, *axis])
        return f'<svg role="img" aria-label="{_text(title)}" viewBox="0 0 {_WIDTH} {height + 26}">{body}</svg>'


def _label(value: object, y: float) -> str:
    return f'<text x="{_LEFT - 14}" y="{y}" text-anchor="end">{_text(value)}</text>'


def _grid(report: Report, chart: _Chart) -> Iterator[str]:
    culprits = set(report.first_difference.ranks if report.first_difference else ())
    ranks = sorted(sorted(report.by_rank, key=lambda rank: rank not in culprits)[:_MAX_ROWS])
    shapes = []
    for row, rank in enumerate(ranks):
        outcome, y = report.by_rank[rank], row * _ROW
        parts_at = outcome.first.step if outcome.first else chart.end
        shapes += [_label(f"rank {rank}", y + 12), chart.bar("none", chart.start, chart.end, y)]
        for start, end in outcome.shared:
            shapes += [
                chart.bar("same", start, min(end, parts_at), y),
                chart.bar("apart", max(start, parts_at), end, y),
            ]
        if rank in culprits:
            shapes.append(chart.bar("first", parts_at, parts_at + 1, y))
    yield "<h2>Steps by rank</h2>"
    yield _legend(same="identical", mark="where the difference began", apart="from the rank's first difference on")
    yield chart.draw("Steps by rank", len(ranks) * _ROW, shapes)
    if len(ranks) < len(report.by_rank):
        yield f"<p>{len(ranks)} of {len(report.by_rank):,} ranks are shown.</p>"


def _plot(name: str, sides: Sequence[Points], chart: _Chart, shown: Callable[[float], str] = "{:.4g}".format) -> str:
    values = [value / 2 for points in sides for _, value in points]  # halved, so that their range cannot overflow
    low, high = min(values), max(values)
    shapes = [_label(shown(2 * high), 14), _label(shown(2 * low), _PLOT - 2)]
    for style, points in zip("ab", sides):
        share = [(step, (value / 2 - low) / (high - low) if high > low else 0.5) for step, value in points]
        places = [(chart.x(step + 0.5), round(_PLOT - 6 - part * (_PLOT - 16), 1)) for step, part in share]
        shapes.append(f'<polyline class="{style}" points="{" ".join(f"{x},{y}" for x, y in places)}"/>')
        shapes += [f'<circle class="{style}" cx="{x}" cy="{y}" r="2"/>' for x, y in places if len(places) < 20]
    return f"<h3>{_text(name)}</h3>{chart.draw(name, _PLOT, shapes)}"


def _charts(report: Report) -> Iterator[str]:
    first = report.first_difference
    rank = next(rank for rank in [*(first.ranks if first else ()), *report.ranks] if rank in report.by_rank)
    sides = [_curves(History(folder_at(path), rank)) for path in (report.a, report.b)]
    steps = [step for outcome in report.by_rank.values() for start, end in outcome.shared for step in (start, end - 1)]
    steps += [step for side in sides for points in side.values() for step, _ in points]
    chart = _Chart(min(steps), max(steps) + 1, first.step if first else None)
    yield from _grid(report, chart)
    yield f"<h2>Logged values on rank {rank}</h2>"
    yield _legend(a="A", b="B, dashed") if any(sides) else "<p>None. <code>run.log(loss=loss)</code> adds a curve.</p>"
    for name in {**sides[0], **sides[1]}:
        yield _plot(name, [side.get(name, []) for side in sides], chart)
        ours, theirs = (dict(side.get(name, [])) for side in sides)
        gaps = [(step, abs(value / 2 - theirs[step] / 2)) for step, value in ours.items() if step in theirs]
        if sizes := [(step, math.log10(gap) + math.log10(2)) for step, gap in gaps if gap]:
            yield _plot(f"{name}: the size of the difference, on a log scale", [sizes], chart, "1e{:+.1f}".format)


def render(report: Report) -> str:
    first = report.first_difference
    title = f"The {'runs' if report.by_rank else 'checkpoints'} " + (
        f"differ at step {first.step:,}" if first else "are identical"
    )
    if not report.has_steps:
        title = f"The {report.compared} {'differ' if first else 'are identical'}"
    facts = [("A", report.a), ("B", report.b), ("Compared", report.scope())]
    if first:
        facts += [
            ("Began on", name_ranks(first.ranks)),
            ("What differs", first.description),
            ("Likely cause", f"{first.cause}. {first.explanation}"),
        ]
    parts = [f"<h1>{title}</h1>", _table([*facts, *(("Note", note) for note in report.notes)])]
    if settings := report.settings():
        rows = ((name, *values) for name, values in settings.items())
        parts += ["<h2>Settings that differ</h2>", _table(rows, ["Setting", "A", "B"])]
    if report.values:
        values = ((value.path, name_ranks(value.ranks), value.detail) for value in report.values)
        parts += ["<h2>Values that differ</h2>", _table(values, ["Value", "On", "Difference"])]
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">""",
            f"<title>{title}</title><style>{_STYLE}</style>",
            *parts,
            *(_charts(report) if report.by_rank else ()),
            "</html>\n",
        ]
    )
