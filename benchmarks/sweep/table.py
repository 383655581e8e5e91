"""The sweep's results as Markdown, for the manual."""

from collections import Counter, defaultdict

from benchmarks.sweep.trial import NOT_COUNTED, PASSED, Outcome

_GROUPS = {"causal": "Causal models", "encoder": "Encoders", "timm": "timm families"}
_PLAIN_ENGINES = (Outcome.ONE_ENGINE, Outcome.PARTLY_IN_PYTORCH)
_SUMMARIES = {
    "engine": "Of the {} models that `torch.export` takes, {} ({:.1%}) give one engine that passes `verify`.",
    "checkpoint": "Of the {} models that run, {} ({:.1%}) pass with all three recipes.",
    "generation": "Of the {} models that transformers generates with, {} ({:.1%}) give its tokens.",
}


def share_that_passes(results):
    """Return how many cases pass, and how many have a model that runs and that ``torch.export`` takes."""
    counted = [result for result in results if result.outcome not in NOT_COUNTED]
    return sum(result.outcome in PASSED for result in counted), len(counted)


def as_markdown(all_results, check):
    """Return one check's tables. That of generation also reads the results of `engine`."""
    results = [result for result in all_results if result.check == check]
    if check == "generation":
        return _generation(results, {one.case: one.outcome for one in all_results if one.check == "engine"})
    counts = Counter((result.case.split("/")[0], result.outcome) for result in results)
    outcomes = [outcome for outcome in Outcome if any(counts[group, outcome] for group in _GROUPS)]
    lines = [
        _summary(_SUMMARIES[check], results),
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


def _summary(sentence, results):
    passed, counted = share_that_passes(results)
    return sentence.format(counted, passed, passed / max(counted, 1))


def _generation(results, engines):
    summaries = [_summary(_SUMMARIES["generation"], results)]
    if plain := [one for one in results if engines.get(one.case) in _PLAIN_ENGINES]:
        summaries.append(
            _summary("Of the {} among them that compile as plain engines, {} ({:.1%}) do.", plain)
        )
    if unknown := sum(one.case not in engines and one.outcome not in NOT_COUNTED for one in results):
        summaries.append(f"For {unknown} of them, the results lack the `engine` check.")
    outcomes, reasons = defaultdict(list), defaultdict(list)
    for result in sorted(results, key=lambda one: one.case):
        name = result.case.split("/")[1]
        outcomes[result.outcome].append(name)
        if result.outcome == Outcome.REFUSED:
            reason = result.detail.partition("\n")[0].removeprefix("it can't be compiled with a cache: ")
            reasons[reason.replace("|", r"\|")].append(name)
    lines = [" ".join(summaries), "", "| Outcome | Count | Architectures |", "| --- | --- | --- |"]
    lines += [f"| {one} | {len(names)} | {', '.join(names)} |" for one in Outcome if (names := outcomes[one])]
    if reasons:
        lines += ["", "| Refused because | Architectures |", "| --- | --- |"]
        lines += [f"| {reason} | {', '.join(names)} |" for reason, names in sorted(reasons.items())]
    return "\n".join(lines)
