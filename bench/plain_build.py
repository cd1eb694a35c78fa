"""Plain TensorRT-RTX on a whole model: python -m bench.plain_build MODEL SHAPES.json ENGINE"""

import json
import sys
from pathlib import Path

import tensorrt_rtx as trt

if __name__ == "__main__":
    model, shapes, engine = sys.argv[1:]
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network, config = builder.create_network(), builder.create_builder_config()
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(model):
        sys.exit("TensorRT does not parse the model")
    if ranges := json.loads(Path(shapes).read_text()):
        profile = builder.create_optimization_profile()
        for name, span in ranges.items():
            profile.set_shape(name, *span)
        config.add_optimization_profile(profile)
    Path(engine).write_bytes(builder.build_serialized_network(network, config))
