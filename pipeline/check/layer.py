"""Decides whether a candidate layer computes what the baseline does."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from pipeline.check.bound import FORMULA_TOLERANCE, Bound, longest_sum
from pipeline.check.observing import Narrowest, Runner
from pipeline.check.probes import Probe, first_probe, further_probes
from pipeline.check.trials import Trial
from pipeline.errors import LayerlabError
from pipeline.load import weights
from pipeline.load.pairs import Pair
from pipeline.measure.watchdog import watching


def check(pair: Pair) -> dict[str, Any]:
    """`status` is passed, wrong, or unchecked for a random layer. Checking stops at the first wrong result."""
    trial, notes = _own_precision(pair)
    trial.shake_weights(only_constant=True)
    rows = _all_probes(pair, trial, "")
    if not _failed(rows) and (wide := _in_float64(pair)):
        rows += _all_probes(pair, wide, " in float64")
    if refused := list(dict.fromkeys(row["probe"] for row in rows if row["status"] == "refused")):
        notes.append(f"The candidate refuses {'; '.join(refused)}.")
    if random := sorted({row["mode"] for row in rows if row["status"] == "unchecked"}):
        notes.append(f"The baseline is random in {' and '.join(random)} mode, so values there are unchecked.")
    failed = _failed(rows)
    return {
        "status": "wrong" if failed else "unchecked" if random else "passed",
        "passed": False if failed else None if random else True,
        "problem": failed and f"on {failed['probe']}, in {failed['mode']} mode, {failed['detail']}",
        "notes": notes,
        "probes": rows,
    }


def recheck(pair: Pair, values: list[Tensor]) -> str | None:
    """Tries the instances that were just timed on an input that they were timed on, and returns the problem."""
    trial, _ = _own_precision(pair)
    probe = Probe("a timed input", lambda _: [value.detach().cpu() for value in values], required=True, gradients=False)
    row = trial.run(probe, compare_values=not trial.is_random())
    return f"after it was timed, {row['detail']}" if row["status"] == "failed" else None


def _all_probes(pair: Pair, trial: Trial, suffix: str) -> list[dict[str, Any]]:
    rows = []
    further = [probe for probe in further_probes(pair.inputs) if trial.bound.is_precise or not probe.needs_precision]
    has_modes = any(side.layer.call is side.layer.module for side in pair.sides.values())
    modes = ["evaluation"] if pair.request["evaluation"] else ["training", "evaluation"][: 1 + has_modes]
    for mode in modes:
        trial.set_mode(mode == "training")
        is_random = trial.is_random()
        # The second mode shares most of its code with the first, so it skips the probes of shape and layout.
        later = [probe for probe in further if mode == modes[0] or probe.required or not probe.gradients]
        for probe in [first_probe(pair.inputs), *([] if is_random else later)]:
            rows.append({"probe": probe.name + suffix, "mode": mode, **trial.run(probe, not is_random)})
            if _failed(rows):
                return rows
    return rows


def _failed(rows: list[dict[str, Any]]) -> dict[str, Any] | None:
    return next((row for row in rows if row["status"] == "failed"), None)


def _own_precision(pair: Pair) -> tuple[Trial, list[str]]:
    candidate, baseline = (
        Runner(side.layer, pair.inputs, pair.device.name, None, pair.autocast)
        for side in (pair.candidate, pair.baseline)
    )
    values = pair.inputs.given(torch.Generator().manual_seed(0))
    floats = [*values, *pair.baseline.layer.module.parameters()]
    dtypes = {each.dtype for each in floats if each.is_floating_point()}
    dtypes |= {getattr(torch, pair.request["autocast"])} if pair.request["autocast"] else set()
    eps = max((torch.finfo(dtype).eps for dtype in dtypes), default=torch.finfo(torch.float32).eps)
    bound = Bound(longest_sum(values, pair.baseline.layer.module), eps, pair.request["tolerance"])
    if exact := _float64_runner(pair, "baseline"):
        return Trial(pair, (candidate, baseline, exact[0]), bound, strict=True), []
    note = "The baseline does not run in float64, so its own results are the reference."
    return Trial(pair, (candidate, baseline, baseline), bound, strict=True), [note]


def _in_float64(pair: Pair) -> Trial | None:
    """Rounding hides small errors of formula, such as the wrong variance. Without it, they stand out."""
    candidate, baseline = (_float64_runner(pair, name) for name in ("candidate", "baseline"))
    if not candidate or not baseline or max(candidate[1], baseline[1]) > torch.finfo(torch.float64).eps:
        return None  # a side that narrows its values by itself rounds as before
    bound = Bound(1, 0, pair.request["tolerance"] or FORMULA_TOLERANCE)
    trial = Trial(pair, (candidate[0], baseline[0], baseline[0]), bound, strict=False)
    trial.shake_weights(only_constant=True)
    return trial


def _float64_runner(pair: Pair, name: str) -> tuple[Runner, float] | None:
    """A new instance in float64 on the CPU, and the eps of the narrowest float that it makes. None if it cannot run."""
    values = pair.inputs.given(torch.Generator().manual_seed(0))
    try:
        layer = pair.fresh(name, torch.float64, "cpu")
        runner = Runner(layer, pair.inputs, "cpu", torch.float64, contextlib.nullcontext)
        narrowest = Narrowest()
        runner.context = lambda: narrowest
        with watching(f"the {name}, in float64,"), pair.running(pair.sides[name]):
            runner.observe(values, Tensor.clone, not pair.request["forward_only"], 0, refill=False)
    except LayerlabError:
        return None
    runner.context = contextlib.nullcontext
    state = weights.state_of(pair.sides[name].layer.module)
    weights.copy_into(layer.module, {k: v for k, v in state.items() if _fits(weights.state_of(layer.module).get(k), v)})
    return runner, narrowest.eps


def _fits(target: Tensor | None, value: Tensor) -> bool:
    return target is not None and target.shape == value.shape
