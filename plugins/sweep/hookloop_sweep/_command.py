"""`hookloop sweep`."""

import argparse


def sweep(argv: list[str]) -> int:
    """Train a config with several values of its options, and rank the results."""
    parser = argparse.ArgumentParser(
        prog="hookloop sweep",
        description=sweep.__doc__,
        epilog="Run the same command again to carry on. Ranges, random and TPE search, the metric "
        "and pruning are set in the config's `sweep` section, or as in sweep.trials=20.",
    )
    parser.add_argument("config", metavar="CONFIG", help="a YAML file, or a run folder")
    parser.add_argument(
        "overrides",
        metavar="KEY=A,B",
        nargs="*",
        default=[],
        help="as in optimizer.lr=1e-4,3e-4. A single value holds for every trial",
    )
    parser.add_argument(
        "-j", "--parallel", type=int, default=1, metavar="N", help="run N trials at a time"
    )
    parser.add_argument("--nproc", type=int, default=1, metavar="N", help="give each trial N ranks")
    parser.add_argument(
        "--accept-changes",
        action="store_true",
        help="keep the trials that have run, even though the config's maths has changed",
    )
    parser.add_argument(
        "--dry-run", action="store_true", help="validate the sweep and describe it, and run nothing"
    )
    args = parser.parse_intermixed_args(argv)
    if min(args.parallel, args.nproc) < 1:
        parser.error("--parallel and --nproc take 1 or more.")

    from hookloop_sweep._sweep import run_sweep  # It imports torch, which --help can do without.

    return run_sweep(args)
