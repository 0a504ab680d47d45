"""Builds the sections of the HTML report. All text from the run goes through `_text`, which redacts and escapes it."""

import base64
import collections
import hashlib
import html
import os
import string
import time
from collections.abc import Iterable, Sequence

from muster import __version__, formatting
from muster.display import messages, provenance
from muster.display.report import figures, timeline
from muster.display.report.excerpts import excerpts
from muster.job.model import STDOUT
from muster.protocol import events
from muster.protocol.verdict import Verdict
from muster.provenance import code_diff, facts
from muster.provenance.redaction import Redactor
from muster.runs import metrics
from muster.runs.reader import Run

_MOST_ROWS = 200
_KINDS: dict[timeline.Kind, str] = {
    "queued": "in the queue",
    "starting": "starting",
    "setup": "setup",
    "useful": "useful",
    "redone": "steps done again",
    "stalled": "no progress",
    "paused": "at a breakpoint",
    "stopping": "stopping",
}


class Page:
    """The report of one run. Masking can miss a secret, so arguments and code are in it only if asked for."""

    def __init__(self, run: Run, verdict: Verdict, *, with_arguments: bool = False, with_patch: bool = False) -> None:
        self._run, self._verdict = run, verdict
        self._with_arguments, self._with_patch = with_arguments, with_patch
        self._entries = list(run.entries())
        self._history = list(metrics.read_history(run.folder))
        last = max([run.last, *(point.at for point in self._history[-1:])])
        self._seconds = max((time.time() if self._verdict.status == "running" else last) - run.began, 1e-3)
        self._redact = Redactor(os.environ)

    def html(self) -> str:
        """Return the whole page. It loads nothing from the network."""
        with open(os.path.join(os.path.dirname(__file__), "page.html"), encoding="utf-8") as file:
            template = file.read()
        script = template.partition("<script>")[2].partition("</script>")[0]
        digest = "sha256-" + base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
        sections = [self._head(), self._timeline(), self._start_up(), self._plots()]
        sections += [self._record(), self._hosts(), self._logs()]
        title = self._text(f"{self._run.name}: {self._verdict.status}")
        return string.Template(template).substitute(title=title, digest=digest, body="\n".join(sections))

    def _text(self, text: object) -> str:
        return html.escape(self._redact(formatting.printable(str(text))))

    def _table(self, heading: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
        cells = ["".join(f"<td>{self._text(cell)}</td>" for cell in row) for row in rows]
        if len(cells) > _MOST_ROWS:
            gap = f'<td colspan="{len(heading)}" class="faint">{len(cells) - _MOST_ROWS} more</td>'
            cells[_MOST_ROWS // 2 : -_MOST_ROWS // 2] = [gap]
        head = "".join(f"<th>{self._text(name)}</th>" for name in heading)
        return "<table>" + "".join(f"<tr>{row}</tr>" for row in [head, *cells]) + "</table>" if cells else ""

    def _head(self) -> str:
        run, status = self._run, self._verdict.status
        hosts = run.plan.hosts if run.plan else ()
        size = (
            f"{formatting.count(sum(host.ranks for host in hosts), 'rank')} on {formatting.count(len(hosts), 'host')}"
        )
        about = [run.program, size, time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(run.began))]
        about += [f"{run.submitted.engine} {run.submitted.id}"] if run.submitted else []
        return (
            f'<h1>{self._text(run.name)} <span class="{status}">{status}</span></h1>'
            f'<p class="faint">{self._text(", ".join([*filter(None, about), f"Muster {__version__}"]))}</p>'
            f'<pre id="verdict">{self._text(messages.verdict(self._verdict).removeprefix("muster: "))}</pre>'
        )

    def _timeline(self) -> str:
        began, seconds = self._run.began, self._seconds
        spans = timeline.spans(self._entries, self._history, began, began + seconds)
        totals: dict[str, float] = collections.defaultdict(float)
        bars = []
        for kind, begin, end, attempt in spans:
            kind = "starting" if kind == "queued" and not self._run.submitted else kind
            totals[kind] += end - begin
            place = f"left:{(begin - began) / seconds:.3%};width:{(end - begin) / seconds:.3%}"
            title = f"attempt {attempt}: {_KINDS[kind]} for {formatting.duration(end - begin)}"
            bars.append(f'<i class="{kind}" style="{place}" title="{title}"></i>')
        key = "".join(
            f'<span><i class="{kind}"></i>{name} {formatting.duration(totals[kind])}</span> '
            for kind, name in _KINDS.items()
            if totals.get(kind, 0) >= 0.05
        )
        useful = (
            f"{totals['useful'] / seconds:.0%}, {formatting.duration(totals['useful'])} of "
            f"{formatting.duration(seconds)}"
        )
        return (
            f'<h2>Timeline</h2><p id="useful">Useful time: {useful}.</p><div class="track">{"".join(bars)}</div>'
            f'<p class="key">{key}</p>{self._table(["after", "what happened"], self._event_rows())}'
        )

    def _event_rows(self) -> Iterable[tuple[str, str]]:
        attempt, seen = 1, set()
        names = self._host_names()
        for at, number, event, _ in self._entries:
            match event:
                case events.Planned(attempt, hosts):
                    where = formatting.listing([host.name for host in hosts], 4)
                    text = f"attempt {attempt} begins on {where}" if attempt else f"setup begins on {where}"
                case _ if isinstance(event, events.Announcement) and not isinstance(event, events.Notice):
                    text = messages.announcement(event, attempt)
                case events.HostLost(reason):
                    text = f"lost {names.get(number, 'a host')}: {reason}"
                case events.Notice(text) if text not in seen:
                    seen.add(text)
                case Verdict():
                    text = messages.verdict(event).partition("\n")[0]
                case _:
                    continue
            yield formatting.duration(max(at - self._run.began, 0)), text.removeprefix("muster: ")

    def _host_names(self) -> dict[int | None, str]:
        """Return the name of each host that had ranks, by the number that the run's entries give it."""
        return {host.stream: host.name for plan in self._run.plans.values() for host in plan.hosts}

    def _start_up(self) -> str:
        parts = timeline.start_up(self._entries, self._history)
        total = sum(seconds for _, seconds in parts)
        rows = "".join(
            f'<tr><td>{name}</td><td>{seconds:.2f}s</td><td><i class="starting" '
            f'style="width:{16 * seconds / max(total, 1e-3):.2f}rem"></i></td></tr>'
            for name, seconds in parts
        )
        started = next((entry.event for entry in self._entries if isinstance(entry.event, events.Started)), None)
        how = f'<p class="faint">{self._text(messages.start(started).removeprefix("muster: "))}</p>' if started else ""
        return f"<h2>Start-up: {formatting.duration(total)}</h2><table>{rows}</table>{how}" if parts else ""

    def _plots(self) -> str:
        def clean(name: str) -> str:
            return self._redact(formatting.printable(name))

        by_time = figures.by_time(self._history, self._run.began, self._seconds, clean)
        if not (by_step := figures.by_step(self._history, clean)):
            note = "The run has no steps. A script can report its own, with muster.progress(step, loss=loss)."
            return f'<h2>Plots</h2><div class="plots">{by_time}</div><p class="faint">{note}</p>'
        return (
            '<h2>Plots</h2><input type="radio" name="axis" id="by-step" checked><label for="by-step">by step</label> '
            '<input type="radio" name="axis" id="by-time"><label for="by-time">by time</label>'
            f'<div class="plots" id="step-plots">{by_step}</div><div class="plots" id="time-plots">{by_time}</div>'
        )

    def _record(self) -> str:
        found = facts.gather(self._run, self._verdict)
        rows = provenance.rows(found, with_arguments=self._with_arguments)
        cells = (
            f"<tr><th>{heading}</th><td>{'<br>'.join(map(self._text, lines))}</td></tr>" for heading, lines in rows
        )
        section = f'<h2>What was run</h2><table id="record">{"".join(cells)}</table>'
        if self._with_patch and found.code:
            patch = provenance.patches(code_diff.uncommitted(found.code, self._redact))
            section += f'<pre id="patch">{self._text(patch or "There were no uncommitted changes.")}</pre>'
        flags = {"--with-arguments": self._with_arguments, "--with-patch": self._with_patch}
        if left_out := " and ".join(flag for flag, is_given in flags.items() if not is_given):
            section += f'<p class="faint">More is shown with {left_out}.</p>'
        return section

    def _hosts(self) -> str:
        if not (plan := self._run.plan):
            return ""
        compared_facts = self._facts()
        differences = [
            (subject, formatting.shorten(value, 80), formatting.listing(hosts, 8))
            for subject, values in compared_facts.items()
            for value, hosts in values.items()
            if len(values) > 1
        ]
        rows = [
            (
                host.name,
                formatting.spans(range(host.first_rank, host.first_rank + host.ranks)),
                ", ".join(host.devices) or "-",
            )
            for host in plan.hosts
        ]
        common = [
            f"{subject} is {next(iter(values))}" for subject, values in compared_facts.items() if len(values) == 1
        ]
        common = [fact for fact in common if ".py " not in fact]
        compared = (
            "Preflight found no difference between them." if compared_facts else "Preflight did not compare them."
        )
        section = f"<h2>Hosts</h2>{self._table(['host', 'ranks', 'GPUs'], rows)}"
        if differences:
            section += self._table(["differs", "value", "on"], differences)
        elif len(rows) > 1:
            section += f"<p>{compared}</p>"
        if common:
            section += f'<p class="faint">On every host: {self._text("; ".join(common))}</p>'
        return section

    def _facts(self) -> dict[str, dict[str, list[str]]]:
        """Return the hosts that reported each value of each fact that preflight compares."""
        names = self._host_names()
        found: dict[str, dict[str, list[str]]] = {}
        for _, host, event, _ in self._entries:
            if isinstance(event, events.Checked) and host in names:
                for subject, value in event.facts.items():
                    hosts = found.setdefault(subject, {}).setdefault(value, [])
                    if names[host] not in hosts:
                        hosts.append(names[host])
        return found

    def _logs(self) -> str:
        found, left_out = excerpts(self._run, self._verdict)
        has_several_attempts = len({excerpt.attempt for excerpt in found}) > 1
        lines = []
        for attempt, rank, stream, texts in found:
            label = f"rank {rank}"
            if has_several_attempts:
                label = f"attempt {attempt} {label}" if attempt else f"setup {label}"
            kind = "stdout" if stream == STDOUT else "stderr"
            lines += [
                f'<div class="{kind}" data-rank="{rank}" data-label="{label}">{self._text(t)}</div>' for t in texts
            ]
        ranks = "".join(f'<option value="{n}">rank {n}</option>' for n in sorted({excerpt.rank for excerpt in found}))
        note = f"{formatting.count(left_out, 'more log')} did not fit. " if left_out else ""
        return (
            '<h2>Logs</h2><input id="search" type="search" placeholder="Search" aria-label="Search the logs"> '
            f'<select id="rank" aria-label="Rank"><option value="">every rank</option>{ranks}</select> '
            f'<span id="count" class="faint"></span><div id="log">{"".join(lines)}</div>'
            f'<p class="faint">{note}A bar marks stderr. What looked like a secret is shown as ***.</p>'
        )
