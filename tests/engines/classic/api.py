"""What a module of TensorRT's bindings offers, and what our source asks of it."""

import ast
import inspect
import re
from typing import NamedTuple

from tests.support import ROOT

# For each file that calls TensorRT: the class of each expression that holds one of its objects.
RECEIVERS = {
    "engines/builder.py": {
        "self._builder": "Builder",
        "network": "INetworkDefinition",
        "parser": "OnnxParser",
        "error": "ParserError",
        "config": "IBuilderConfig",
        "profile": "IOptimizationProfile",
        "timings": "ITimingCache",
        "tensor": "ITensor",
        "layer": "ILayer",
    },
    "engines/context.py": {
        "self._context": "IExecutionContext",
        "self._context.engine": "ICudaEngine",
        "inspector": "EngineInspector",
    },
    "engines/flavour.py": {"runtime": "Runtime"},
    "engines/network/read.py": {
        "network": "INetworkDefinition",
        "handle": "ITensor ILayer IResizeLayer IAttentionInputLayer",
        "attention": "IAttention",
    },
    "engines/runner.py": {
        "self._runtime": "Runtime",
        "self.trt.Runtime(logger)": "Runtime",
        "self._engine": "ICudaEngine",
        "self._cache": "IRuntimeCache",
        "configs[mode]": "IRuntimeConfig",
        "configs[Mode.LAZY]": "IRuntimeConfig",
        "configs[Mode.EAGER]": "IRuntimeConfig",
        "configs[Mode.GENERAL]": "IRuntimeConfig",
        "configs[Mode.OWN_GRAPHS]": "IRuntimeConfig",
    },
    "engines/worker.py": {},
}


class Use(NamedTuple):
    place: str
    owners: list[str]  # the member is one of these classes'; "" is the module
    member: str
    call: ast.Call | None
    is_assigned: bool


def described(trt, library=None):
    """By class, then by member: its signatures, and whether it can be assigned."""

    def member(value):
        text = (value.fget if isinstance(value, property) else value).__doc__ or ""
        found = re.findall(r"^(?:\d+\. )?\w*(\(.*\) -> .+)$", text, re.MULTILINE)
        is_code = isinstance(value, property) or inspect.isroutine(value)
        return {
            "signatures": list(map(_without_module, found)) if is_code else [],
            "assignable": isinstance(value, property) and value.fset is not None,
        }

    classes, pending = {}, [("", trt)]
    for name, owner in pending:
        members = {key: getattr(owner, key, None) for key in dir(owner)}
        classes[name] = {key: member(value) for key, value in members.items()}
        nested = {k: v for k, v in members.items() if inspect.isclass(v) and k[0] != "_"}
        pending += [(f"{name}.{key}".lstrip("."), value) for key, value in nested.items()]
    return classes


def _without_module(signature):
    """Releases of pybind11 also spell the same types differently."""
    signature = re.sub(r"tensorrt\w*\.(tensorrt\w*\.)?", "", signature)
    signature = re.sub(r"typing\.SupportsInt( \| typing\.SupportsIndex)?", "int", signature)
    return re.sub(r"\b(typing|typing_extensions|collections\.abc)\.", "", signature)


def accepts(signature, call):
    """Whether the count of arguments and the keywords of this call fit."""
    text = re.sub(r"<[^<>]*>", "None", signature.rpartition(" -> ")[0])
    parameters = ast.parse(f"def f{text.replace('::', '.')}: ...").body[0].args
    names = [parameter.arg for parameter in parameters.args if parameter.arg != "self"]
    required = names[: len(names) - len(parameters.defaults)]
    keywords = {keyword.arg for keyword in call.keywords}
    given = [arg for arg in call.args if ast.unparse(arg) != "self"]
    if any(isinstance(argument, ast.Starred) for argument in given):
        return len(given) <= len(names)
    rest = names[len(given) :]
    return len(given) <= len(names) and set(required[len(given) :]) <= keywords <= set(rest)


def attributes_in(file):
    """Each attribute that the file reads or writes, with the call of it, if there is one."""
    tree = ast.parse((ROOT / file).read_text("utf-8"))
    calls = {node.func: node for node in ast.walk(tree) if isinstance(node, ast.Call)}
    return [(node, calls.get(node)) for node in ast.walk(tree) if isinstance(node, ast.Attribute)]


def owners_of(file, attribute):
    receiver = ast.unparse(attribute.value)
    if found := re.fullmatch(r"(?:[\w.]+\.)?_?trt((?:\.[A-Z]\w*)*)", receiver):
        return [found[1].lstrip(".")]
    return RECEIVERS[file].get(receiver, "").split()


def uses():
    for file in RECEIVERS:
        for node, call in attributes_in(file):
            if owners := owners_of(file, node):
                is_assigned = isinstance(node.ctx, ast.Store)
                yield Use(f"{file}:{node.lineno}", owners, node.attr, call, is_assigned)
