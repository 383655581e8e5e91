"""The sweep's results as Markdown, for the manual."""

from collections import Counter

from benchmarks.sweep.trial import NOT_COUNTED, PASSED, Outcome

_GROUPS = {"causal": "Causal models", "encoder": "Encoders", "timm": "timm families"}
_SUMMARIES = {
    "engine": "Of the {} models that `torch.export` takes, {} ({:.1%}) give one engine that passes `verify`.",
    "checkpoint": "Of the {} models that run, {} ({:.1%}) pass with all three recipes.",
}


def share_that_passes(results):
    """Return how many cases pass, and how many have a model that runs and that ``torch.export`` takes."""
    counted = [result for result in results if result.outcome not in NOT_COUNTED]
    return sum(result.outcome in PASSED for result in counted), len(counted)


def as_markdown(results, check):
    counts = Counter((result.case.split("/")[0], result.outcome) for result in results)
    outcomes = [outcome for outcome in Outcome if any(counts[group, outcome] for group in _GROUPS)]
    passed, counted = share_that_passes(results)
    lines = [
        _SUMMARIES[check].format(counted, passed, passed / max(counted, 1)),
        "",
        f"| Outcome | {' | '.join(_GROUPS.values())} |",
        "| --- " * (len(_GROUPS) + 1) + "|",
        *(f"| {outcome} | {' | '.join(str(counts[g, outcome]) for g in _GROUPS)} |" for outcome in outcomes),
    ]
    if check == "checkpoint":
        # Nearly all pass, so only the others are named.
        lines += ["", "| Outcome | Cases |", "| --- | --- |"]
        for outcome in (one for one in outcomes if one not in (*PASSED, *NOT_COUNTED)):
            lines.append(
                f"| {outcome} | {', '.join(one.case for one in results if one.outcome == outcome)} |"
            )
        return "\n".join(lines)
    for group, title in _GROUPS.items():
        lines += ["", f"### {title}", "", "| Outcome | Architectures |", "| --- | --- |"]
        for outcome in outcomes:
            cases = (result.case.split("/") for result in results if result.outcome == outcome)
            if names := sorted(name for own, name in cases if own == group):
                lines.append(f"| {outcome} | {', '.join(names)} |")
    return "\n".join(lines)
