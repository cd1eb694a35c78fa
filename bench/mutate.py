"""Breaks the runtime one line at a time, and lists what no test notices: python -m bench.mutate

A mutant drops one statement, or forces one condition. It runs, in a forked process, only the tests
that reach its line, the quickest first. Name FILE or FILE:LINE, or pass --waits, to try fewer.
Linux only.
"""

import argparse
import ast
import copy
import gc
import hashlib
import importlib
import os
import pickle
import re
import shutil
import signal
import sys
import tempfile
import threading
import time
import types
from pathlib import Path

import pytest

import partitioner
from partitioner.bundle.reader import Bundle
from tests.simulator.engine import shared_builder

PACKAGE = Path(partitioner.__path__[0])
OTHERS = (
    "engines/runner engines/context engines/provider kernels/memory kernels/pool kernels/arrays"
)
FILES = [*sorted(PACKAGE.glob("runtime/*.py")), *sorted(PACKAGE.glob("backends/*.py"))]
FILES += [PACKAGE / f"{name}.py" for name in OTHERS.split()]
TESTS = ["tests/runtime", "tests/gpu", "tests/guards/test_calls.py", "tests/bundle/test_lean.py"]
WAIT = re.compile(
    r"\s*[\w.]*\b(synchronize|_?wait(_for)?|settle|follow\w*|come_to_rest|__dlpack__)\("
)


def changes(node):
    """Yield the name of each way to break the node, and what takes its place."""
    stores = isinstance(node, ast.Assign) and not all(isinstance(t, ast.Name) for t in node.targets)
    calls = isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
    if stores or calls or isinstance(node, ast.Raise | ast.Delete | ast.AugAssign | ast.Break):
        yield "drop", ast.Pass()
    elif isinstance(node, ast.If | ast.IfExp):
        for change, operator, value in (("always", ast.Or(), True), ("never", ast.And(), False)):
            forced = copy.copy(node)
            forced.test = ast.BoolOp(operator, [node.test, ast.Constant(value)])
            yield change, forced


def mutants(path):
    """Yield each mutant of a file: its path, line, change and position in the tree."""
    tree = ast.parse(path.read_text("utf-8"))
    for position, node in enumerate(ast.walk(tree)):
        for change, _ in changes(node):
            yield path, node.lineno, change, position


def drops_a_wait(mutant):
    """Of the host for the GPU, or of one stream for another."""
    path, line, change, _ = mutant
    return change == "drop" and WAIT.match(path.read_text("utf-8").splitlines()[line - 1])


def apply(path, change, position):
    """Swap the mutant's code into the functions that have been imported."""
    tree = ast.parse(path.read_text("utf-8"))
    target = list(ast.walk(tree))[position]
    new = ast.copy_location(dict(changes(target))[change], target)

    class Replace(ast.NodeTransformer):
        def visit(self, node):
            return new if node is target else self.generic_visit(node)

    codes = [compile(ast.fix_missing_locations(Replace().visit(tree)), str(path), "exec")]
    for code in codes:
        codes += [const for const in code.co_consts if isinstance(const, types.CodeType)]
    by_place = {(code.co_qualname, code.co_firstlineno): code for code in codes}
    for function in gc.get_objects():
        if type(function) is types.FunctionType and function.__code__.co_filename == str(path):
            old = function.__code__
            function.__code__ = by_place.get((old.co_qualname, old.co_firstlineno), old)


def remember_builds(folder):
    """The runtime takes no part in a build, so each is made once."""
    real = partitioner.build

    def build(model, output, **options):
        if options.get("lean"):  # it refers to a file beside it
            return real(model, output, **options)
        given = model.SerializeToString() + repr(options).encode()
        kept = Path(folder, hashlib.sha256(given).hexdigest())
        if not kept.exists():
            real(model, kept, **options)
        shutil.rmtree(output, ignore_errors=True)
        return Bundle(shutil.copytree(kept, output)).plan

    partitioner.build = build


def in_child(work, *arguments):
    if pid := os.fork():
        return pid
    try:
        os._exit(work(*arguments))
    finally:
        os._exit(1)


class Plugin:
    def __init__(self, chosen, jobs, longest, folder):
        self.chosen, self.jobs, self.longest, self.folder = chosen, jobs, longest, Path(folder)

    def pytest_runtest_logreport(self, report):
        self.failed += [report.longreprtext] * report.failed

    def failures(self, item, following):
        self.failed = []
        item.ihook.pytest_runtest_protocol(item=item, nextitem=following)
        return self.failed

    def measure(self, items):
        """Writes down each test's time, and the lines that it reaches."""
        names, found = set(map(str, FILES)), []

        def trace(frame, event, _):
            if frame.f_code.co_filename not in names:
                return None
            found[-1][1].add((frame.f_code.co_filename, frame.f_lineno))
            return trace

        threading.settrace(trace)
        for item, following in zip(items, [*items[1:], None], strict=True):
            found.append([0, set()])
            start = time.process_time()  # builds wait for workers, and happen only now
            sys.settrace(trace)
            if failed := self.failures(item, following):
                print(item.nodeid, *failed, sep="\n", flush=True)
                return 1
            found[-1][0] = time.process_time() - start
        (self.folder / "lines").write_bytes(pickle.dumps(found))
        return 0

    def survives(self, mutant, tests):
        path, _, change, position = mutant
        apply(path, change, position)
        for (seconds, item), (_, following) in zip(tests, [*tests[1:], (0, None)], strict=False):
            signal.alarm(int(10 + 5 * seconds))  # a hang is noticed too
            if self.failures(item, following):
                return 1
        return 0

    def pytest_runtestloop(self, session):
        session.config._tmp_path_factory.getbasetemp()
        session.config.pluginmanager.unregister(name="terminalreporter")
        shared_builder()  # the simulator's, which each child would load again
        for path in FILES:  # a module that a child imported for itself would have no mutant
            importlib.import_module(
                ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
            )
        if os.waitpid(in_child(self.measure, session.items), 0)[1]:
            pytest.exit("the tests fail with no mutant", 1)
        measured = zip(
            pickle.loads((self.folder / "lines").read_bytes()), session.items, strict=True
        )
        by_time = sorted(measured, key=lambda pair: pair[0][0])
        running, pending, survivors = {}, self.chosen[::-1], 0
        while pending or running:
            if pending and len(running) < self.jobs:
                path, line, *_ = mutant = pending.pop()
                tests = [
                    (seconds, item)
                    for (seconds, lines), item in by_time
                    if (str(path), line) in lines and seconds <= self.longest
                ]
                running[in_child(self.survives, mutant, tests)] = mutant
                continue
            pid, status = os.wait()
            path, line, change, _ = running.pop(pid)
            if status == 0:
                survivors += 1
                text = path.read_text("utf-8").splitlines()[line - 1].strip()
                print(f"{path.relative_to(PACKAGE)}:{line} {change}: {text}", flush=True)
        print(f"{survivors} of {len(self.chosen)} mutants survive")
        return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("places", nargs="*", metavar="FILE[:LINE]")
    parser.add_argument("--waits", action="store_true", help="drop only the waits")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--longest", type=float, default=1e9, help="skip tests slower than this")
    arguments = parser.parse_args()
    chosen = [
        mutant
        for path in FILES
        for mutant in mutants(path)
        if not arguments.places
        or any(f"{path}:{mutant[1]}".endswith(p) or str(path).endswith(p) for p in arguments.places)
    ]
    if arguments.waits:
        chosen = list(filter(drops_a_wait, chosen))
    with tempfile.TemporaryDirectory() as folder:
        remember_builds(folder)
        plugin = Plugin(chosen, arguments.jobs, arguments.longest, folder)
        return pytest.main(
            [*TESTS, "-q", "--capture=sys", "--tb=line", f"--basetemp={folder}/tmp"], [plugin]
        )


if __name__ == "__main__":
    raise SystemExit(main())
