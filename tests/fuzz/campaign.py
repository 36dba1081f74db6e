"""Runs a fuzzer's cases, half with bounds checks and half with the machine code that users get."""

import argparse
import logging
import multiprocessing
import os
import time
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytensor

from tests.fuzz import oracle


def checks_bounds(number):
    """True for one of each pair of numbers, and unrelated to the remainders that fuzzers use."""
    return number.bit_count() % 2 == 0


def bounds_checks(are_on):
    """It holds for the kernels that are first called within."""
    return patch.dict(os.environ, PYTENSOR_FASTPATH_CHECK_BOUNDS=str(int(are_on)))


@contextmanager
def quietly():
    logging.disable(logging.ERROR)
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)


def parser_for(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--fail-fast", action="store_true", help="stop at the first fault")
    parser.add_argument("--minutes", type=float, default=np.inf, help="start no case after that")
    return parser


def _judged(fault, case, is_checked):
    counts = Counter()
    oracle.settled.clear()
    with bounds_checks(is_checked), quietly(), pytensor.config.change_flags(on_opt_error="raise"):
        try:
            reason = fault(case, counts)
        except Exception as error:
            reason = f"{error!r:.300}"
    return reason, counts + oracle.settled


def run(fault, cases, arguments, shares_processes=True):
    """Prints each `fault(case, counts)` and a summary, and returns the exit status.

    Kernels last as long as their process, so each kind of machine code has a process of its own.
    That also lets the campaign name a case that crashes, and go on.
    """
    processes, counts, start = {}, Counter(), time.monotonic()
    ran = faults = 0
    for place, case in enumerate(cases):
        is_checked = checks_bounds(case if isinstance(case, int) else place)
        if is_checked not in processes:
            processes[is_checked] = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
        done = processes[is_checked].submit(_judged, fault, case, is_checked)
        has_crashed = isinstance(done.exception(), BrokenProcessPool)
        reason, seen = ("its process ended", {}) if has_crashed else done.result()
        if has_crashed or not shares_processes:
            processes.pop(is_checked).shutdown()
        counts.update(seen)
        counts[code := "with bounds checks" if is_checked else "without bounds checks"] += 1
        ran, faults = ran + 1, faults + bool(reason)
        if reason:
            print(f"fault in {case}, {code}: {' '.join(reason.split())}", flush=True)
        minutes = (time.monotonic() - start) / 60
        if (reason and arguments.fail_fast) or minutes > arguments.minutes:
            break
    for process in processes.values():
        process.shutdown()
    print(*(f"{name}: {count}" for name, count in sorted(counts.items())), sep="\n")
    print(f"{ran} cases in {(time.monotonic() - start) / 60:.1f} minutes, {faults} faults")
    return int(bool(faults) or not ran)
