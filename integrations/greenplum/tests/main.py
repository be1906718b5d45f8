"""What scripts/test-greenplum does once it has built the module and made its namespaces."""

import argparse
import subprocess
import sys
import unittest
from pathlib import Path
from typing import NoReturn

import compare
import measure
from cluster import Cluster


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """The script has the usage."""
        self.exit(2, f"test-greenplum: {message}\n")


def parse_arguments() -> argparse.Namespace:
    parser = Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("--check-arguments", action="store_true")
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--sql", type=Path)
    parser.add_argument("--measure", action="store_true")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--query", action="append", choices=[*measure.CASES, "all"])
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--run", nargs=argparse.REMAINDER)
    parser.add_argument("tests", nargs="*")
    arguments = parser.parse_args()

    actions = [arguments.sql or arguments.measure, arguments.run, arguments.tests]
    if sum(map(bool, actions)) > 1:
        parser.error("give one action")
    if arguments.run == []:
        parser.error("--run needs a command")
    if (arguments.json or arguments.query) and not arguments.measure:
        parser.error("--json and --query need --measure")
    if arguments.rounds is not None and not (arguments.measure and arguments.sql):
        parser.error("--rounds needs --measure and --sql")
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds needs a number from 1")
    if arguments.query and arguments.sql:
        parser.error("give --query or --sql, not both")
    if arguments.sql and not arguments.sql.is_file():
        parser.error(f"{arguments.sql} is not a file")
    if arguments.set and not any(actions[:2]):
        parser.error("--set needs --sql, --measure or --run")
    if any("=" not in setting for setting in arguments.set):
        parser.error("--set needs NAME=VALUE")
    return arguments


class PromptResult(unittest.TextTestResult):
    """Shows a failure at once, since a run is long and a hang ends it."""

    def stopTest(self, test: unittest.TestCase) -> None:
        for failed, trace in self.errors + self.failures:
            if failed.id().startswith(test.id()):
                print(trace, file=sys.stderr)
        super().stopTest(test)


def run_tests(names: list[str]) -> bool:
    loader = unittest.TestLoader()
    if names:
        loader.testNamePatterns = [f"*{name}*" for name in names]
    suite = loader.discover(str(Path(__file__).parent))
    if suite.countTestCases() == 0:
        sys.exit(f"test-greenplum: no test's name has {' or '.join(names)} in it")
    return unittest.TextTestRunner(verbosity=2, resultclass=PromptResult).run(suite).wasSuccessful()


def run_client(command: list[str], settings: dict[str, str]) -> bool:
    with Cluster(settings=settings) as cluster:
        status = subprocess.run(command, env=cluster.client_environment()).returncode
        if settings.get("shared_preload_libraries") != "":
            for view in ["plancast_plannings", "plancast_dispatches"]:
                show = ["psql", "--no-psqlrc", "--command", f"SELECT * FROM {view}"]
                subprocess.run(show, env=cluster.client_environment(), check=True)
    return status == 0


def main() -> bool:
    arguments = parse_arguments()
    settings = dict(setting.split("=", 1) for setting in arguments.set)

    if arguments.check_arguments:
        return True
    if arguments.measure and arguments.sql:
        measure.measure_file(arguments.sql, arguments.rounds or 3, settings, arguments.json)
        return True
    if arguments.measure:
        measure.measure_named(arguments.query, settings, arguments.json)
        return True
    if arguments.sql:
        return compare.main(arguments.sql, settings)
    if arguments.run:
        return run_client(arguments.run, settings)
    return run_tests(arguments.tests)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
