"""``python -m benchmarks.sweep``: run the cases that a results file lacks, and print the table."""

import argparse
import dataclasses
import fnmatch
import json
from pathlib import Path

from benchmarks.sweep.models import case_names
from benchmarks.sweep.runner import CHECKS, run_isolated
from benchmarks.sweep.table import as_markdown
from benchmarks.sweep.trial import PASSED, Result


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as causal/llama or 'timm/*'")
    parser.add_argument("--results", type=Path, default=Path("sweep.jsonl"), help="read, and appended to")
    parser.add_argument("--retry", action="store_true", help="run again what did not pass")
    parser.add_argument("--only", choices=CHECKS, help="one of the checks; 'checkpoint' builds no engine")
    parser.add_argument("--target", default="sm89")
    parser.add_argument("--seconds", type=int, default=300, help="the CPU time that one case may take")
    options = parser.parse_args(arguments)

    lines = options.results.read_text().splitlines() if options.results.exists() else []
    results = {(one.case, one.check): one for one in (Result(**json.loads(line)) for line in lines)}
    chosen = [case for case in case_names() if any(fnmatch.fnmatch(case, one) for one in options.patterns)]
    for check in [options.only] if options.only else CHECKS:
        cases = [case for case in chosen if check != "generation" or case.startswith("causal/")]
        for case in cases:
            if (case, check) not in results or (options.retry and results[case, check].outcome not in PASSED):
                result = results[case, check] = run_isolated(case, check, options.target, options.seconds)
                with options.results.open("a") as file:
                    print(json.dumps(dataclasses.asdict(result)), file=file)
                print(f"{case}: {result.outcome} ({result.seconds} s) {result.detail:.200}", flush=True)
        print(as_markdown([one for one in results.values() if one.case in cases], check), end="\n\n")


if __name__ == "__main__":
    main()
