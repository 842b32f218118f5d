"""Checks many cases of the zoo, and lists those that fail by their symptom.

`python tests/run_zoo.py --cases 3000` runs the seeds 0 to 2999. `--first SEED --cases 1` repeats
one case, with its output and the whole traceback.
"""

import argparse
import gc
import io
import multiprocessing
import os
import sys
import time
import traceback
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout

import torch

from zoo.cases import draw_case
from zoo.checks import check
from zoo.reference import BrokenPromiseError


def failure_of(seed):
    """The symptom and its details, or None."""
    try:
        check(draw_case(seed))
    except BrokenPromiseError as error:
        return error.args
    except Exception as error:  # a rank died or hung, or the plain loop itself failed
        return f"the check itself raised {type(error).__name__}", traceback.format_exc()
    return None


def quiet_failure_of(seed):
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        return failure_of(seed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=300, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="cases at a time")
    options = parser.parse_args()
    seeds, single = range(options.first, options.first + options.cases), options.cases == 1
    torch.set_num_threads(1)  # the quickest for tiny models, and it leaves fork safe
    os.register_at_fork(after_in_child=gc.freeze)

    start, failures = time.monotonic(), defaultdict(list)
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
        results = pool.map(failure_of if single else quiet_failure_of, seeds)
        for done, (seed, failure) in enumerate(zip(seeds, results, strict=True), 1):
            if failure:
                failures[failure[0]].append((seed, str(failure[1]).strip()))
                print(f"seed {seed}: {failure[0]}", file=sys.stderr)
            if done % 100 == 0:
                print(f"{done} cases, {sum(map(len, failures.values()))} failed", file=sys.stderr)

    for symptom, found in sorted(failures.items()):
        print(f"\n{symptom} ({len(found)})")
        for seed, details in found:
            shown = details if single else details.splitlines()[-1][:200]
            print(f"  seed {seed}: {shown}\n    {draw_case(seed)}")
    failed, seconds = sum(map(len, failures.values())), time.monotonic() - start
    print(f"\n{failed} of {len(seeds)} cases failed, in {seconds:.0f} s.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
