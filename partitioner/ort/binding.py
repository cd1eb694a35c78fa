"""An `IOBinding` that records what is bound, since a call may go to engines or to ONNX Runtime."""

from __future__ import annotations

import threading
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort

from partitioner.engines.onnx_runtime import CUDA
from partitioner.errors import FeedError
from partitioner.kernels.device import synchronize_gpu
from partitioner.kernels.memory import ALIGNMENT
from partitioner.ort import compat
from partitioner.ort.adapted_session import AdaptedSession
from partitioner.ort.remote_session import RemoteSession
from partitioner.ort.session_options import config_entry
from partitioner.ort.settings import NVIDIA
from partitioner.ort.values import OrtValue, is_tensor, on_cuda, to_host, value_at, wrap, wrap_array
from partitioner.runtime import binding as engine_binding
from partitioner.system.dtypes import is_number
from partitioner.tensors.value_types import is_numeric


class Unallocated(NamedTuple):
    """An output that the next call allocates. As in ONNX Runtime, later calls overwrite it."""

    device_type: str
    device_id: int


class IOBinding(ort.IOBinding):  # type: ignore[misc]
    """A drop-in `IOBinding`. Bad arguments go to the base class, so that it raises its error."""

    def __init__(self, session: Any) -> None:
        self._home = getattr(session, "_described", session)
        self._forwarded_inputs: dict[str, Any] = {}  # what ONNX Runtime's binding holds
        self._forwarded_outputs: dict[str, Any] = {}
        self._in_use = threading.Lock()  # ONNX Runtime's binding, which another thread may detach
        self._attach(self._home)
        self._input_names = {port.name for port in session.get_inputs()}
        self._input_names.update(port.name for port in session.get_overridable_initializers())
        self._output_types = {port.name: port.type for port in session.get_outputs()}
        self._copies_inputs = session.get_providers()[0] in NVIDIA
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, Any] = {}  # an `OrtValue`, or `Unallocated`
        self._engine_binding: tuple[AdaptedSession, engine_binding.IOBinding] | None = None

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        is_plain = isinstance(arr_on_cpu, np.ndarray) and is_number(arr_on_cpu.dtype)
        if not is_plain or name not in self._input_names:
            super().bind_cpu_input(name, arr_on_cpu)
        # A GPU provider takes its copy now, so the caller may go on to change the array.
        array = np.array(arr_on_cpu, order="C") if self._copies_inputs else arr_on_cpu
        self.bind_ortvalue_input(name, OrtValue.ortvalue_from_numpy(array))

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Any,
        buffer_ptr: int,
    ) -> None:
        # torch puts an empty tensor at 0, which ONNX Runtime takes for an input alone.
        address = buffer_ptr or (ALIGNMENT if 0 in tuple(shape) else 0)
        value = value_at((device_type, device_id), element_type, shape, address)
        self.bind_ortvalue_input(name, value)

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        if name not in self._input_names or not isinstance(ortvalue, ort.OrtValue):
            super().bind_ortvalue_input(name, ortvalue)
        self._inputs[name], self._engine_binding = wrap(ortvalue), None

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Any = None,
        buffer_ptr: int | None = None,
    ) -> None:
        if buffer_ptr is None:
            ort.OrtDevice.make(device_type, device_id)
            self._outputs[name], self._engine_binding = Unallocated(device_type, device_id), None
            return
        if element_type is None or shape is None:
            super().bind_output(name, device_type, device_id, element_type, shape, buffer_ptr)
        value = value_at((device_type, device_id), element_type, shape, buffer_ptr)
        self.bind_ortvalue_output(name, value)

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        if not isinstance(ortvalue, ort.OrtValue):
            super().bind_ortvalue_output(name, ortvalue)
        self._outputs[name], self._engine_binding = wrap(ortvalue), None

    def clear_binding_inputs(self) -> None:
        super().clear_binding_inputs()
        self._inputs, self._forwarded_inputs, self._engine_binding = {}, {}, None

    def clear_binding_outputs(self) -> None:
        super().clear_binding_outputs()
        self._outputs, self._forwarded_outputs, self._engine_binding = {}, {}, None

    def synchronize_inputs(self) -> None:
        super().synchronize_inputs()  # on a stub, whose inputs no node reads, this does nothing
        self._wait_for_gpus()

    def synchronize_outputs(self) -> None:
        super().synchronize_outputs()
        self._wait_for_gpus()

    def get_outputs(self) -> list[OrtValue]:
        if not any(isinstance(value, Unallocated) for value in self._outputs.values()):
            return list(self._outputs.values())
        with self._in_use:
            self._forward_outputs()
            return list(map(wrap, super().get_outputs()))

    def get_outputs_as_ortvaluevector(self) -> Any:
        return compat.value_vector(self.get_outputs())

    def copy_outputs_to_cpu(self) -> list[Any]:
        if all(map(is_tensor, values := list(self._outputs.values()))):
            return [v.numpy() if on_cuda(v) else v.numpy().copy() for v in values]
        with self._in_use:
            self._forward_outputs()
            outputs: list[Any] = super().copy_outputs_to_cpu()
        return outputs

    def _is_for(self, session: Any) -> bool:
        return compat.native_session(self._home) is compat.native_session(session)

    def _detach(self) -> None:
        """Let go of ONNX Runtime's session, and so of its weights, once any call has ended."""
        with self._in_use:
            if self._attached is not self._home:
                self._attach(self._home)

    def _attach(self, session: Any) -> None:
        """Start a new binding of ONNX Runtime's, on this session. What we have recorded stays."""
        super().__init__(session)
        self._attached = session  # only now, since the old binding must not outlive its session
        self._forwarded_inputs, self._forwarded_outputs = {}, {}
        self._via_host = CUDA not in session.get_providers()  # so GPU tensors are staged

    @property
    def _holds_only_numbers(self) -> bool:
        """Whether outputs are bound, and all are numeric tensors."""
        types = (self._output_types.get(name, "") for name in self._outputs)
        return bool(self._outputs) and all(map(is_numeric, types))

    @property
    def _is_repeatable(self) -> bool:
        """Whether a call that failed on the engines has left the inputs as they were."""
        return self._engine_binding is None or not self._engine_binding[1]._overwritten_inputs()

    def _run_on_engines(self, session: AdaptedSession | RemoteSession, options: Any) -> None:
        if isinstance(session, RemoteSession):
            self._run_as_feed(session)
            return
        if self._engine_binding is None or self._engine_binding[0] is not session:
            self._engine_binding = None  # if the new one is refused, nothing has been overwritten
            self._engine_binding = session, self._make_engine_binding(session)
        binding = self._engine_binding[1]
        key = "disable_synchronize_execution_providers"
        session.run_binding(binding, waits=options is None or config_entry(options, key) != "1")
        if unallocated := [name for name, v in self._outputs.items() if isinstance(v, Unallocated)]:
            results = dict(zip(self._outputs, binding.get_outputs(), strict=True))
            for name in unallocated:
                self.bind_ortvalue_output(name, wrap_array(results[name]))

    def _run_as_feed(self, session: RemoteSession) -> None:
        """Run in a helper process, which cannot reach the bound memory."""
        results = session.run_feed(list(self._outputs), self._inputs)
        for (name, bound), result in zip(self._outputs.items(), results, strict=True):
            if isinstance(bound, Unallocated):
                self.bind_ortvalue_output(name, wrap_array(result))
            elif (tuple(bound.shape()), bound.numpy().dtype) == (result.shape, result.dtype):
                bound.update_inplace(result)
            else:
                raise FeedError(f"output {name!r} is bound to another shape or type; bind it again")

    def _make_engine_binding(self, session: AdaptedSession) -> engine_binding.IOBinding:
        """Return a binding of the engines' session, with the same inputs and outputs."""
        binding = session.io_binding()
        for name, value in self._inputs.items():
            binding.bind_ortvalue_input(name, value)
        for name, value in self._outputs.items():
            if isinstance(value, Unallocated):
                binding.bind_output(name, *value)
            else:
                binding.bind_ortvalue_output(name, value)
        return binding

    def _run_on_onnx_runtime(self, session: Any, options: Any) -> None:
        """Run on ONNX Runtime. Without its CUDA provider, GPU tensors pass through the host."""
        with self._in_use:
            if self._attached is not session:
                self._attach(session)
            self._run_attached(session, options)

    def _run_attached(self, session: Any, options: Any) -> None:
        if self._via_host:
            self._wait_for_gpus()
        for name, value in self._inputs.items():
            if self._forwarded_inputs.get(name) is not value:
                sent = self._forwarded_inputs[name] = to_host(value) if self._via_host else value
                super().bind_ortvalue_input(name, sent)
        self._forward_outputs()
        session.run_with_iobinding(self, options)
        results = map(wrap, super().get_outputs())
        for (name, bound), result in zip(self._outputs.items(), results, strict=True):
            if isinstance(bound, Unallocated):
                needs_upload = self._via_host and bound.device_type == "cuda"
                if needs_upload and is_numeric(self._output_types[name]):
                    uploaded = OrtValue.ortvalue_from_numpy(result.numpy(), *bound)
                    self.bind_ortvalue_output(name, uploaded)
                else:
                    self.bind_ortvalue_output(name, result)
            elif self._via_host and on_cuda(bound):
                bound.update_inplace(result)

    def _forward_outputs(self) -> None:
        """Bind the outputs that have changed on ONNX Runtime's binding."""
        for name, value in self._outputs.items():
            if self._forwarded_outputs.get(name) is value:
                continue
            sent = value
            if isinstance(value, Unallocated):
                is_staged = self._via_host and value.device_type == "cuda"
                super().bind_output(name, *(() if is_staged else value))
            else:
                if self._via_host and on_cuda(value):
                    shape, element_type = value.shape(), value.element_type()
                    sent = OrtValue.ortvalue_from_shape_and_type(shape, element_type)
                super().bind_ortvalue_output(name, sent)
            self._forwarded_outputs[name] = sent

    def _wait_for_gpus(self) -> None:
        values = (*self._inputs.values(), *self._outputs.values())
        for index in {value.__dlpack_device__()[1] for value in values if on_cuda(value)}:
            synchronize_gpu(index)
