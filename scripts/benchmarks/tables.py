"""Write the tables of docs/benchmarks.md, and the README's chart, from the JSON that run.py leaves.

Given several runs on one kind of device, each row comes from the run with its median ratio to the best rival.
"""

import argparse
import itertools
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from racing import OURS, Row


def ratios(row: Row, baseline: bool) -> dict[str, float]:
    """Return the peers' or the baselines' times as multiples of gendisc's, least first."""
    ours = row["results"].get(OURS, {}).get("ms")
    timed = {name: found for name, found in row["results"].items() if ours and name != OURS and "ms" in found}
    found = {name: own["ms"] / ours for name, own in timed.items() if own["baseline"] == baseline}
    return dict(sorted(found.items(), key=lambda entry: entry[1]))


def rivals(row: Row) -> dict[str, float]:
    return ratios(row, False) | ratios(row, True)


def least_ratio(row: Row) -> float:
    """Return the ratio to the best peer, or failing that to the best baseline."""
    return next(iter(rivals(row).values()), 0)


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def multiple(ratio: float) -> str:
    return (
        f"{ratio:,.0f}" if ratio >= 10 else f"{ratio:.1f}" if ratio >= 1 else f"{ratio:.2f}"
    ) + "\N{MULTIPLICATION SIGN}"


def against(row: Row, names: Iterable[str]) -> str:
    """Name each rival after its multiple. A star marks a time scaled up from some rows, and a dagger another answer."""
    found, results = rivals(row), row["results"]
    marks = {name: "*" * (results[name]["share"] < 1) + "†" * ("failure" in results[name]) for name in found}
    return ", ".join(f"{multiple(found[name])} {name}{marks[name]}" for name in names)


def verdicts(row: Row) -> Iterator[tuple[str, str, bool]]:
    """Yield each target that was measured, what was found, and whether that meets it."""
    found, ours = rivals(row), row["results"].get(OURS, {}).get("ms")
    for name, target in row["targets"].items():
        if name == "ms" and ours:
            yield f"{target:g} ms", f"{figure(ours)} ms", ours <= target
        elif name in found:
            yield f"{multiple(target)} {name}", multiple(found[name]), found[name] >= target


def line(row: Row) -> str:
    notes = [f"MISSES {target}" for target, _, met in verdicts(row) if not met]
    for name, found in row["results"].items():
        notes += [f"FAILED {name}: {found['failure']}"] if "failure" in found else []
        notes += [f"no {name}: {found['left_out'][:40]}"] if "left_out" in found else []
    ours = figure(row["results"].get(OURS, {}).get("ms", math.nan))
    return f"{row['task']:34} {row['size']:24} {ours:>7} ms  " + "; ".join([against(row, rivals(row)), *notes])


def ranking(rows: Sequence[Row]) -> str:
    """Return the rows from the least ratio up: those with a peer, and then the others."""
    ordered = sorted(rows, key=least_ratio)
    parts = {"Against the best peer": True, "With no peer": False}
    return "\n".join(
        f"\n{title}\n" + "\n".join(line(row) for row in ordered if bool(ratios(row, False)) == has_peer)
        for title, has_peer in parts.items()
    )


def floor(row: Row, machine: Row) -> tuple[float, str]:
    """Return the least milliseconds that the hardware allows, and what sets them."""
    return max(
        (1000 * row["work"][0] / machine["bytes_per_second"], "memory"),
        (1000 * row["work"][1] / machine["operations_per_second"], "arithmetic"),
        (1000 * machine["seconds_per_call"], "one call"),
    )


def markdown(runs: dict[str, Row]) -> Iterator[str]:
    for device, run in runs.items():
        machine, rows = run["machine"], [row for row in run["rows"] if "ms" in row["results"].get(OURS, {})]
        memory, best = "device_mb" if device == "GPU" else "host_mb", [ratios(row, False) for row in rows]
        least = sorted(min(found.values()) for found in best if found) or [math.nan]
        yield f"## On the {device}\n\n{', '.join(filter(None, [machine['gpu'], machine['cpu']]))}. "
        yield f"A copy moves {machine['bytes_per_second'] / 1e9:,.0f} GB/s, and a float32 matrix product runs at "
        yield f"{machine['operations_per_second'] / 1e9:,.0f} GFLOP/s.\n"
        yield ", ".join(f"{name} {version}" for name, version in machine["versions"].items()) + ".\n\n"
        losses = sum(ratio < 1 for ratio in least)
        yield f"Of {len(least)} rows with a peer, {losses} {'is' if losses == 1 else 'are'} slower than the best one. "
        yield f"The median is {multiple(least[len(least) // 2])} as fast.\n\n### Headline rows\n\n"
        yield from _table(
            "Task | Size | ms | Best peer | Floor, ms | Over the floor",
            [
                [*_begin(row), against(row, list(rivals(row))[:1]), f"{figure(limit)} ({cause})", multiple(ms / limit)]
                for row in rows
                if row["work"]
                for ms, (limit, cause) in [(row["results"][OURS]["ms"], floor(row, machine))]
            ],
        )
        found = [(row, *verdict) for row in rows for verdict in verdicts(row)]
        yield f"### Targets\n\n{sum(met for *_, met in found)} of {len(found)} are met.\n\n"
        missed = [[row["task"], row["size"], target, measured] for row, target, measured, met in found if not met]
        yield from _table("Missed in | Size | Target | Measured", missed)
        for group in dict.fromkeys(row["group"] for row in rows):
            yield f"### `{group}`\n\n"
            tasks = list(dict.fromkeys(row["task"] for row in rows if row["group"] == group))
            own = sorted((row for row in rows if row["group"] == group), key=lambda row: tasks.index(row["task"]))
            yield from _table(
                "Task | Size | ms | Spread | First call, ms | Peak MB | Times as fast as",
                [[*_begin(row), *_costs(row["results"][OURS], memory), against(row, rivals(row))] for row in own],
            )


def chart(runs: dict[str, Row], path: Path) -> None:
    """Draw each charted row's speed as a multiple of its fastest peer's, and name the slowest of its targets too."""
    from matplotlib.figure import Figure

    charted = [
        {row["chart"]: row for row in run["rows"] if row["chart"] and ratios(row, False)} for run in runs.values()
    ]
    labels = list(dict.fromkeys(itertools.chain(*charted)))
    drawing = Figure(figsize=(2.2 + 4.2 * len(runs), 1.1 + 0.36 * len(labels)), layout="constrained")
    panels = drawing.subplots(1, len(runs), sharex=True, sharey=True, squeeze=False)[0]
    for panel, rows, run in zip(panels, charted, runs.values(), strict=True):
        for label, row in rows.items():
            names, ratio = list(ratios(row, False)), min(ratios(row, False).values())
            panel.barh(labels.index(label), ratio - 1, 0.6, left=1, color="#2a6f97" if ratio >= 1 else "#c8553d")
            names = names[:1] + [name for name in names[1:] if name in row["targets"]][-1:]
            for offset, name, colour in zip((1, -8), names, ("black", "grey"), strict=False):
                place = max(ratio, 1), labels.index(label)
                shift = (4, offset if len(names) > 1 else -3)
                panel.annotate(against(row, [name]), place, shift, textcoords="offset points", size=8, color=colour)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set_xscale("log")
        panel.set_xticks(ticks := [1, 3, 10, 30, 100, 300], map(str, ticks))
        panel.set_title(run["machine"]["gpu"] or run["machine"]["cpu"], size=10)
        panel.set_xlabel("times as fast as the fastest peer")
        panel.spines[["top", "right", "left"]].set_visible(False)
        panel.tick_params(which="both", left=False)
    panels[0].set_xlim(right=4 * panels[0].get_xlim()[1])
    panels[0].set_yticks(range(len(labels)), labels)
    panels[0].invert_yaxis()
    drawing.savefig(path, dpi=130)


def read(paths: Sequence[Path]) -> dict[str, Row]:
    runs: dict[str, Row] = {}
    repeats: dict[str, dict[tuple[str, ...], list[Row]]] = {}
    for run in (json.loads(path.read_text()) for path in paths):
        device = "GPU" if run["machine"]["gpu"] else "CPU"
        own = repeats.setdefault(device, {})
        for row in run["rows"]:
            own.setdefault((row["group"], row["task"], row["size"]), []).append(row)
        runs[device] = run | {"rows": [sorted(rows, key=least_ratio)[(len(rows) - 1) // 2] for rows in own.values()]}
    return runs


def _begin(row: Row) -> list[str]:
    return [row["task"], row["size"], figure(row["results"][OURS]["ms"])]


def _costs(ours: Row, memory: str) -> list[str]:
    spread = "" if ours["spread_ms"] is None else f"{ours['spread_ms'] / ours['ms']:.0%}"
    return [spread, figure(ours["first_ms"]), f"{ours[memory]:,.0f}"]


def _table(header: str, rows: Sequence[Sequence[str]]) -> Iterator[str]:
    if rows:
        lines = [header, " | ".join(["---"] * len(rows[0])), *(" | ".join(row).replace("*", r"\*") for row in rows)]
        yield "".join(f"| {own} |\n" for own in lines) + "\n"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", nargs="+", type=Path)
    parser.add_argument("--chart", type=Path, metavar="OUT.png")
    parser.add_argument("--ranking", action="store_true", help="print the rows by ratio, and not the tables")
    arguments = parser.parse_args()
    runs = read(arguments.json)
    print("\n".join(ranking(run["rows"]) for run in runs.values()) if arguments.ranking else "".join(markdown(runs)))
    if arguments.chart:
        chart(runs, arguments.chart)
