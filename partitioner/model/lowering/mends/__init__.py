"""Other spellings of operators that TensorRT accepts, and then computes differently.

ONNX Runtime is the reference. Each rule first checks that its node has the faulty form, and names
the fault with `Emitter.mends`. If it then cannot rewrite the node, the node stays on the CPU with
those words as its reason. `bench/sweep` is what finds such faults.
"""
