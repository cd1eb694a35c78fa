"""Plans one case as a build would, and compares each way of running it with ONNX Runtime.

The build's own check of numbers takes no part: what is tested is that the rules alone are enough.
"""

import tempfile
from pathlib import Path

import numpy as np

from partitioner.build.job import prepare
from partitioner.bundle.reader import MODELS
from partitioner.compare import allowing_for
from partitioner.engines import flavour
from partitioner.engines.builder import Builder
from partitioner.engines.check import evaluator_of, jittered, magnifies_rounding, node_tolerance
from partitioner.engines.cpu import OrtError, OrtModel, Settings
from partitioner.engines.guard import outside
from partitioner.engines.network.graph import RunFailure, Unevaluable
from partitioner.planning.blocks import TENSORRT
from partitioner.planning.options import Options
from partitioner.planning.shapes.size import hi, is_sampled, lo, opt, origins
from tests.support.sweep import control, layers, layout, pointwise  # noqa: F401 (they register recipes)
from tests.support.sweep.draw import Draw, Impossible
from tests.support.sweep.known import explain, explain_failure
from tests.support.sweep.recipes import RECIPES

PLAIN = Settings(optimise=False, threads=1)


class InProcess:
    """Stands where the pool of workers would, and calls the real TensorRT directly."""

    def __init__(self, at_stake=lambda outcome: None):
        """`at_stake` is told what a crash would mean from then on."""
        self._at_stake = at_stake
        trt = flavour.load("rtx")
        self.toolchain = flavour.Toolchain("rtx", trt.__version__, flavour.PORTABLE, "")
        self.builder = Builder(trt, self.toolchain)
        self._scratch = tempfile.TemporaryDirectory()
        self.folder = Path(self._scratch.name)

    def probe(self, request):
        self._at_stake("refused")  # a build survives TensorRT's crash, and moves the node
        reply = self.builder.answer(request, self.folder / MODELS, None)
        self._at_stake("crashed")
        return reply


def draw(op, seed):
    try:
        RECIPES[op](drawn := Draw(op, seed))
        return drawn.case()
    except Impossible:
        return None


def references(case):
    """The model on ONNX Runtime, and each feed that it takes with its results."""
    try:
        session = OrtModel(case.model.SerializeToString(), PLAIN)
        runs = [(case.feeds[0], session.run(case.feeds[0]))]
    except OrtError:
        return None, []
    for feed in case.feeds[1:]:
        try:
            runs.append((feed, session.run(feed)))
        except OrtError:
            continue
    return session, runs


def judge(service, case, session, runs):
    """One word for the outcome, and details if something is wrong."""
    feeds = [feed for feed, _ in runs]
    shapes = {
        name: [
            pick([feed[name].shape for feed in feeds]) for pick in (min, lambda all: all[0], max)
        ]
        for name in feeds[0]
    }
    options = Options(strategy="fewest", shapes=shapes, samples=feeds, **case.options)
    job = prepare(case.model, options, service, quiet=True)
    for number, (_, expected) in enumerate(runs):
        if problem := _shape_problem(job, expected, at_opt=number == 0):
            return "differs", problem
    blocks = job.planner().blocks
    twins = {block: job.twin(block)[0] for block in blocks}
    engines = [block for block in blocks if block.device == TENSORRT]

    def request(block, build):
        return job.subgraphs.form(twins[block], block.inputs, block.outputs, build=build).request

    def on_twin(block, feed):
        return OrtModel(twins[block].SerializeToString(), PLAIN, service.folder / MODELS).run(feed)

    def differences(run):
        found = (_difference(job, blocks, run, case, session, *pair) for pair in runs)
        return min(filter(None, found), default=None)  # "differs" sorts before "known"

    if found := differences(on_twin):
        return found[0], f"through its twins, {found[1]}" if found[0] == "differs" else found[1]
    if any(service.probe(request(block, False)).error for block in engines):
        return "refused", ""
    evaluators = {
        block: evaluator_of(service.builder, request(block, False), service.folder / MODELS)
        for block in engines
    }

    def on_network(block, feed):
        ranges = job.subgraphs.shape_ranges(block.inputs), job.subgraphs.value_ranges(block.inputs)
        if block not in evaluators or outside(feed, *ranges):
            return on_twin(block, feed)
        return evaluators[block].run(list(feed.values()))

    if engines and (found := differences(on_network)):
        builds = not any(service.probe(request(block, True)).error for block in engines)
        return found if builds else ("refused", "")
    subject = (node for block in engines for node in block.nodes if node.name.startswith("subject"))
    return ("agrees" if any(subject) else "on the CPU"), ""


def _shape_problem(job, expected, at_opt):
    for value, array in zip(job.model.graph.outputs, expected, strict=True):
        fact = job.subgraphs.analysis.fact(value)
        for stated in (fact.kind.dims, fact.shape):
            if stated is not None and (
                len(stated) != array.ndim
                or not all(
                    _admits(own, n, at_opt) for own, n in zip(stated, array.shape, strict=True)
                )
            ):
                return f"our analysis gives {value.name} {fact.kind.dims} in {fact.shape_range}, not {array.shape}"
    return ""


def _admits(size, actual, at_opt):
    if size is None or is_sampled([size]):
        return True
    if at_opt and not origins([size]):
        return max(opt(size), 0) == actual
    return lo(size) <= actual <= max(hi(size), 0)


def _difference(job, blocks, run, case, session, feed, expected):
    values = dict(feed)
    try:
        for block in blocks:
            results = run(block, {value.name: values[value.name] for value in block.inputs})
            values.update(zip((value.name for value in block.outputs), results, strict=True))
    except (RunFailure, Unevaluable, OrtError) as error:
        return _outcome(explain_failure(case, feed, str(error)), feed, repr(error))
    arrays = [*feed.values(), *expected]
    half = case.options or any(array.dtype == np.float16 for array in arrays)
    allowed = node_tolerance(case.op, half=bool(half))
    for index, name in enumerate(session.outputs):
        noise = _noise(case, session, feed, index, expected[index], bool(half))
        found = allowing_for(noise, values[name], expected[index], allowed)
        if not found.passed:
            known = explain(case, feed, name, values[name], expected[index])
            return _outcome(known, feed, f"{name} {found}")
    return None


def _outcome(known, feed, words):
    if known:
        return "known", known
    return "differs", f"at {[array.shape for array in feed.values()]}, {words}"


def _noise(case, session, feed, index, expected, half):
    """As in the build's check, a sum may differ as far as rounding its terms moves it.

    So may any result under `--precision fp16`, which rounds the inputs themselves.
    """
    random = np.random.default_rng(0)
    has_body = case.op in ("If", "Loop", "Scan")
    if not case.options and (has_body or not magnifies_rounding(case.op, half=half)):
        return
    data = {"x0"} & feed.keys() if case.op in ("Resize", "Upsample") else feed
    for _ in range(8):
        moved = feed | {name: jittered(feed[name], random, half=half) for name in data}
        yield session.run(moved)[index], expected, "rounding alone moves it"
