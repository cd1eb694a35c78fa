"""Measures, on the samples, the ranges that `--precision int8` quantises to."""

from __future__ import annotations

import math

import numpy as np

from partitioner.engines.onnx_runtime import Opener
from partitioner.errors import FeedError
from partitioner.graph.model import Model
from partitioner.graph.nodes import name_of
from partitioner.graph.weights import WeightStore
from partitioner.model.int8 import Calibration, quantisable
from partitioner.options import Options
from partitioner.paths import libraries
from partitioner.shapes.observe import Trial, Wanted, observe
from partitioner.tensors.feeds import read_feed


def calibrate(model: Model, options: Options, store: WeightStore, ort: Opener) -> Calibration:
    """A product whose activations were all 0, or not finite, has no range and stays in float32."""
    samples = [read_feed(sample, model.signature) for sample in options.samples]
    products, trials = quantisable(model), [Trial(sample, generated=False) for sample in samples]
    wanted = Wanted(set(products.values()), peaks=True)
    seen = observe(model, trials, wanted, store, libraries(options.custom_op_libraries), ort)
    for run, words in seen.failures.items():
        raise FeedError(f"the model fails on sample {run + 1}: {words}; correct the sample")
    peaks = dict(seen.peaks)
    for value in set(model.graph.inputs).intersection(products.values()):
        peaks[value] = float(np.max([np.abs(s[name_of(value)]).max(initial=0) for s in samples]))
    return {name: peaks[x] for name, x in products.items() if 0 < peaks.get(x, 0) < math.inf}
