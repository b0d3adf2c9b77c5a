"""A run for the terminal, and the wording that pages share."""

import textwrap
from typing import Any

from pipeline.report.explanation_text import micros, shorten
from pipeline.units import duration, figure

WORK = {"eval": "Evaluation", "forward_backward": "Forward plus backward"}
PHASES = {"train": "training", "eval": "evaluation"}


def hardware(environment: dict[str, Any]) -> str:
    threads = f"{environment['threads']} thread{'s' * (environment['threads'] > 1)}"
    return f"{environment['device']}, {threads}, {environment['gpu'] or environment['cpu']}"


def batch_shape(config: dict[str, Any]) -> str:
    return "{batch}x{channels}x{side}x{side}".format(**config["input"])


def accuracy(run: dict[str, Any]) -> str:
    value = run["eval"]["accuracy"]
    return "none" if value is None else f"{value:.1%}"


def speedup(row: dict[str, Any]) -> str:
    if "speedup" not in row:
        return "baseline"
    return "{}x ({} to {})".format(*(figure(row["speedup"][key]) for key in ("median", "low", "high")))


def crowding(what: str, counters: dict[str, Any], wall_s: float) -> list[str]:
    """A thread pool that loses one core to another program can run a hundred times slower."""
    if (counters["core_wait_s"] or 0) <= 0.1 * wall_s:
        return []
    return [
        f"during {duration(wall_s)} of {what}, threads waited {duration(counters['core_wait_s'])} for a free core, "
        "so its times are too high; stop other programs or lower threads"
    ]


def run_warnings(run: dict[str, Any]) -> list[str]:
    found = [
        f"in {PHASES[phase]}, the new layer is never called at {', '.join(names)}"
        for phase, names in (run["conversion"] or {}).get("never_called", {}).items()
        if names
    ]
    if run["check"]["training"] == "random":
        found.append("the network is random in training mode, so only evaluation mode was checked")
    if (run["eval"]["profile"] or {}).get("mixes_threads"):
        found.append("from Python 3.12 on, cProfile mixes in the queue's thread, so its shares are unreliable")
    if run["eval"]["loss"] is None or None in run["train"]["loss"]:
        found.append("training diverged, so these weights mean nothing; lower train.lr")
    if run["environment"]["device"] == "cpu_async":  # whose host and queue share the cores by design
        return [*found, "cpu_async shows how waits mislead a profiler; its times are no device's speed"]
    for phase, word in PHASES.items():
        found += crowding(word, run[phase]["counters"], run[phase]["total_s"])
    return found


def speed_warnings(speed: dict[str, Any]) -> list[str]:
    found = []
    for number, process in enumerate(speed["samples"], 1):
        sides = [side for work in process.values() for side in work.values()]
        waited = {"core_wait_s": sum(side["counters"]["core_wait_s"] or 0 for side in sides)}
        wall_s = sum(side["calls"] * sum(side["call_s"]) for side in sides)
        found += crowding(f"timing process {number}", waited, wall_s)
    return found


def speed_summary(speed: dict[str, Any]) -> str:
    lines = [f"{speed['name']}, {batch_shape(speed['config'])}, on {hardware(speed['environment'])}"]
    for row in speed["speeds"]:
        lines.append(
            f"  {WORK[row['work']]:<23}{row['model']:<10}{duration(row['time_s']['median']):>9}  {speedup(row)}"
        )
    return "\n".join(lines + [f"  warning: {warning}" for warning in speed_warnings(speed)])


def explanations(run: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {"train": run, "eval": run["eval"]["explanation"]} if "ledger_us" in run else {}


def summary(run: dict[str, Any]) -> str:
    rows = [("check", _check(run["check"]))]
    if run["conversion"]:
        rows.append(("layers", _conversion(run["conversion"])))
    if "train" in run:
        rows += _timings(run) + _profiles(run) + [("warning", text) for text in run_warnings(run)]
    lines = [f"{run['name']}, {batch_shape(run['config'])}, on {hardware(run['environment'])}"]
    for label, text in rows:
        lines += textwrap.wrap(text, 110, initial_indent=f"  {label:<9}", subsequent_indent=" " * 11)
    return "\n".join(lines)


def _check(check: dict[str, Any]) -> str:
    if not check["passed"]:
        return f"WRONG: {check['problem']}"
    worst = max(each["error"] for each in check["tensors"])
    text = f"output and gradients match float64 (largest relative error {worst:.1e})"
    is_loose = max(each["allowed"] for each in check["tensors"]) > 0.01
    return text + ", but only loosely: the built-in network's own rounding is about as large" * is_loose


def _conversion(conversion: dict[str, Any]) -> str:
    if "weights" in conversion:
        return f"{len(conversion['swapped'])} replaced with your own"
    left = list(conversion["builtin"])
    named = ", ".join(left[:8]) + (f" and {len(left) - 8} more" if len(left) > 8 else "")
    built_for = f" for {conversion['isa']}" if conversion["isa"] else ""
    counts = f"{len(conversion['swapped'])} swapped, {len(conversion['fused'])} fused"
    return f"{counts}{built_for}; built-in: {named or 'none'}"


def _timings(run: dict[str, Any]) -> list[tuple[str, str]]:
    train, data = run["train"], run["data"]
    first, last = ("not finite" if loss is None else figure(loss) for loss in (train["loss"][0], train["loss"][-1]))
    train_s, eval_s = (duration(run[phase]["typical_step_s"]) for phase in PHASES)
    used = train["counters"]
    rows = [
        ("train", f"{train_s} a step, {len(train['loss']):,} steps; loss {first} to {last}"),
        (
            "eval",
            f"{eval_s} a step; accuracy {accuracy(run)} on {data['eval_images']:,} images of {data['name']}",
        ),
        (
            "counters",
            f"training took {duration(used['user_s'])} user, {duration(used['system_s'])} system, "
            f"{used['minor_faults'] + used['major_faults']:,} page faults",
        ),
    ]
    if run["sync"]["note"] and run["sync"]["mode"] != "step":
        rows.append(("sync", run["sync"]["note"]))
    return rows


def _profiles(run: dict[str, Any]) -> list[tuple[str, str]]:
    rows = []
    for phase, word in PHASES.items():
        if not (profile := run[phase]["profile"]):
            continue
        text = f"{word} took {profile['slowdown']:.2f}x as long under {profile['profiler']}"
        if profile["slowdown"] < 1 and profile["profiled_faults"] + 1000 < min(profile["unprofiled_faults"]) / 2:
            text += f" ({profile['profiled_faults']:,} page faults, against {min(profile['unprofiled_faults']):,})"
        explanation = explanations(run).get(phase)
        if explanation:
            billed, caused = (largest_row(explanation, key) for key in ("billed_us", "caused_us"))
            text += f"; most caused by {caused}" + (f", most billed to {billed}" if billed != caused else "")
        elif profile.get("blamed"):
            text += f", which blames {most_blamed(profile)}"
        elif profile["profiler"] == "nvtx":
            text += "; only a run under Nsight Systems keeps the ranges"
        rows.append(("profile", text))
        for finding in explanation["findings"][:2] if explanation else []:
            per_step = micros(finding["at_stake_us"] / profile["steps"])
            rows.append(("", f"finding: {finding['cause']}, {per_step} a step at stake"))
    return rows


def largest_row(explanation: dict[str, Any], key: str) -> str:
    row = max(explanation["layers"], key=lambda row: row[key])
    return f"{shorten(row['name'], 40)} ({row[key] / explanation['wall_us']:.0%})"


def most_blamed(profile: dict[str, Any]) -> str:
    return f"{shorten(profile['blamed'][0]['name'], 60)} ({profile['blamed'][0]['share']:.0%})"
