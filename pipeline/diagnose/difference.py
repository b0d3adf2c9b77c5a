"""The difference of two explanations. It subtracts, and so sums to the difference in wall time."""

from typing import Any

STEP_COVERAGE = 0.8  # steps stand for a window only if they fill most of it


def difference(candidate: dict[str, Any], baseline: dict[str, Any], per_step: bool = False) -> dict[str, Any]:
    """Candidate minus baseline: for the mean step if both are made of steps, else for the windows."""
    by_step = per_step or all(
        sum(step["duration_us"] for step in side["steps"]) >= STEP_COVERAGE * side["wall_us"]
        for side in (candidate, baseline)
    )
    counts = [len(side["steps"]) if by_step else 1 for side in (candidate, baseline)]

    def subtract(ours: dict[str, float], theirs: dict[str, float]) -> dict[str, float]:
        return {key: ours.get(key, 0) / counts[0] - theirs.get(key, 0) / counts[1] for key in ours | theirs}

    def listed(key: str, name: str, figure: str) -> dict[str, float]:
        sums: list[dict[str, float]] = [{}, {}]
        for side, total in zip((candidate, baseline), sums, strict=True):
            for entry in side[key]:
                total[entry[name]] = total.get(entry[name], 0) + entry[figure]
        return dict(sorted(subtract(*sums).items(), key=lambda item: -abs(item[1])))

    billed = listed("layers", "name", "billed_us")
    return {
        "per": "step" if by_step else "window",
        "wall_us": candidate["wall_us"] / counts[0] - baseline["wall_us"] / counts[1],
        "ledger_us": subtract(candidate["ledger_us"], baseline["ledger_us"]),
        "phases_us": subtract(candidate["phases_us"], baseline["phases_us"]),
        "layers": [
            {"name": name, "billed_us": billed[name], "caused_us": caused}
            for name, caused in listed("layers", "name", "caused_us").items()
        ],
        "at_stake_us": listed("findings", "cause", "at_stake_us"),
    }
