"""What an engine computes on the simulated GPU."""

import onnx
import onnxruntime as ort

# Operators whose output size can depend on the values of an operand other than the first.
_SIZED = {
    "ConstantOfShape": 0,
    "Expand": 1,
    "If": 0,
    "Loop": 0,
    "Range": 0,
    "Reshape": 1,
    "Slice": 1,
    "Tile": 1,
    "TopK": 1,
}


class Blueprint:
    """What the simulation knows of one engine."""

    def __init__(self, twin, folder, shapes, values):
        """`shapes` and `values` are ranges by the twin's input names."""
        options = ort.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(folder)
        )
        self.session = ort.InferenceSession(
            twin.SerializeToString(), options, ["CPUExecutionProvider"]
        )
        graph = twin.graph
        self.inputs = {f"input_{i}": port.name for i, port in enumerate(graph.input)}
        self.outputs = [f"output_{i}" for i in range(len(graph.output))]
        ports = zip([*self.inputs, *self.outputs], [*graph.input, *graph.output], strict=True)
        self.types = {
            n: onnx.helper.tensor_dtype_to_np_dtype(p.type.tensor_type.elem_type) for n, p in ports
        }
        self.shapes = {name: shapes[own] for name, own in self.inputs.items()}
        self.values = {name: values[own] for name, own in self.inputs.items() if own in values}
        self.host = set(self.values)
        self.corrupt = lambda outputs: outputs
        data, sized = {own for name, own in self.inputs.items() if name not in self.values}, set()
        for node in graph.node:
            reads = {
                *node.input,
                *(i for a in node.attribute for inner in a.g.node for i in inner.input),
            }
            if reads & sized or data & set(node.input[_SIZED.get(node.op_type, 99) :]):
                sized.update(node.output)
            if reads & (sized if node.op_type in ("Shape", "Size") else data):
                data.update(node.output)
        self.by_data = {
            name
            for name, port in zip(self.outputs, graph.output, strict=True)
            if port.name in sized
        }

    def run(self, arrays):
        results = self.session.run(None, {own: arrays[name] for name, own in self.inputs.items()})
        return dict(zip(self.outputs, self.corrupt(results), strict=True))
