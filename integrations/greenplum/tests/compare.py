"""Runs a file of SQL under each route, and compares what psql prints."""

import difflib
import re
import subprocess
from collections.abc import Mapping
from pathlib import Path

from cluster import ROUTES, Cluster

# psql puts this between a result's rows, where no text of a statement or message has it.
ROW_SEPARATOR = "\x1e"
RESULT_ROWS = re.compile(r"\x1e(.*?)(\(\d+ rows?\))\n", re.DOTALL)

# Which segment fails first is a race.
PROCESS_IN_MESSAGE = re.compile(r"\((?:seg-?\d+|entry db)( slice\d+)? +\S+ pid=\d+\)")


def is_ordered(text: str) -> bool:
    """Whether the last statement in `text` has an ORDER BY outside all parentheses."""
    statement = text.rpartition(";\n")[0].rpartition(";\n")[2]
    count = 1
    while count:
        statement, count = re.subn(r"\([^()]*\)", " ", statement)
    return re.search(r"\border\s+by\b", statement, re.IGNORECASE) is not None


def normalize(output: str) -> list[str]:
    """Removes what differs between two runs on stock: processes, and the order of some rows."""
    output = PROCESS_IN_MESSAGE.sub(r"(segment\1)", output)

    lines: list[str] = []
    position = 0
    for result in RESULT_ROWS.finditer(output):
        before = output[position:result.start()]
        rows = result[1].split(ROW_SEPARATOR)[:-1]
        lines += [*before.splitlines(), *(rows if is_ordered(before) else sorted(rows)), result[2]]
        position = result.end()
    return lines + output[position:].splitlines()


def run_file(cluster: Cluster, file: Path, environment: Mapping[str, str] = {}) -> list[str]:
    options = ["--no-psqlrc", "--echo-queries", "--no-align", "--record-separator", ROW_SEPARATOR]
    done = subprocess.run(
        ["psql", *options, "--file", str(file)],
        env={**cluster.client_environment(), **environment},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="backslashreplace",
    )

    # An error in SQL is a result to compare, but a lost connection leaves the rest untried.
    if done.returncode not in (0, 3):
        raise RuntimeError(f"psql did not get to the end of {file}:\n{done.stdout[-2000:]}")
    return normalize(done.stdout)


def main(file: Path, settings: Mapping[str, str]) -> bool:
    """Each run has a new cluster, and the one for stock does not load the module."""
    with Cluster(settings={**settings, "shared_preload_libraries": ""}) as cluster:
        expected = run_file(cluster, file)
    errors = sum("ERROR:  " in line for line in expected)
    print(f"stock: {len(expected)} lines, with {errors} errors")

    all_agree = True
    for route in ROUTES[1:]:
        with Cluster(settings={**settings, "plancast.route": route}) as cluster:
            found = run_file(cluster, file)
            with cluster.connect() as session:
                [(cut, total)] = session.run(
                    "SELECT coalesce(sum(CASE WHEN route <> 'stock' THEN dispatches END), 0),"
                    " coalesce(sum(dispatches), 0) FROM plancast_dispatches"
                )

        verdict = "the same" if found == expected else "DIFFERENT"
        print(f"{route}: {verdict}, with {cut} of {total} dispatched plans cut")
        for line in difflib.unified_diff(expected, found, "stock", route, lineterm=""):
            print(line)
        all_agree = all_agree and found == expected
    return all_agree
