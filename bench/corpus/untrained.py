"""Recreate the corpus models that have random weights: python untrained.py DEST [NAME...]

Each shows a form that people ship. Needs fetch.py and export.py beside it, what they need, and
onnxscript.
"""

from __future__ import annotations

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from export import export
from fetch import Feed, Recipe, main, noise
from onnxruntime import quantization
from torch import nn


def by_dynamo(model: nn.Module, args: tuple[Any, ...], out: Path, **options: Any) -> None:
    torch.onnx.export(model.eval(), args, out, external_data=False, verbose=False, **options)


class Residual(nn.Sequential):
    def __init__(self, width: int) -> None:
        first, second = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        super().__init__(first, nn.ReLU(), second)

    def forward(self, x):
        return torch.relu(x + super().forward(x))


class Images(quantization.CalibrationDataReader):
    def __init__(self) -> None:
        self.feeds = iter([{"image": noise(1, 3, 224, 224, seed=seed)} for seed in range(3)])

    def get_next(self) -> Feed | None:
        return next(self.feeds, None)


def quantised_cnn(out: Path, **options: Any) -> Feed:
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(3, 64, 7, 2, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1), Residual(64)),
        *(nn.Conv2d(64, 128, 3, 2, 1), nn.ReLU(), Residual(128)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)),
    )
    with tempfile.TemporaryDirectory() as tmp:
        source = Path(tmp, "float.onnx")
        export(model, (torch.randn(1, 3, 224, 224),), source, {"image": {}}, {"logits": {}})
        quantization.quantize_static(source, out, Images(), **options)
    return {"image": noise(1, 3, 224, 224, seed=9)}


class GreedyDecoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encode, self.embed = nn.Linear(80, 512), nn.Embedding(8000, 512)
        self.mix, self.head = nn.Linear(1024, 512), nn.Linear(512, 8000)

    def forward(self, frames):
        memory = torch.tanh(self.encode(frames))
        state, tokens = memory.mean(0, keepdim=True), torch.ones(1, dtype=torch.long)
        step, going = 0, True
        while going and step < 40:
            context = torch.softmax(state @ memory.t(), -1) @ memory
            state = torch.tanh(self.mix(torch.cat([self.embed(tokens[-1:]), context], 1)))
            token = self.head(state).argmax(-1)
            tokens, step, going = torch.cat([tokens, token]), step + 1, bool(token[0] != 2)
        return tokens


def greedy_loop(out: Path) -> Feed:
    """A decoder that stops at its end token, scripted so that the loop is in the graph."""
    torch.manual_seed(0)
    model, axes = torch.jit.script(GreedyDecoder()), {"frames": {0: "time"}}
    export(model, (torch.randn(200, 80),), out, axes, {"tokens": {0: "length"}})
    return {"frames": noise(200, 80)}


class Denoiser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        widen, narrow = nn.Conv1d(257, 512, 5, padding=2), nn.Conv1d(512, 257, 5, padding=2)
        self.mask = nn.Sequential(widen, nn.ReLU(), narrow, nn.Sigmoid())
        self.register_buffer("window", torch.hann_window(512))

    def forward(self, audio):
        spectrum = torch.stft(audio, 512, 128, window=self.window, return_complex=True)
        parts = torch.view_as_real(spectrum)
        masked = parts * self.mask(parts.square().sum(-1).log1p())[..., None]
        return torch.fft.irfft(torch.view_as_complex(masked), dim=1)


def stft_denoiser(out: Path) -> Feed:
    """STFT, a convolutional mask, and an inverse DFT of each frame."""
    torch.manual_seed(0)
    ports = {"input_names": ["audio"], "output_names": ["frames"]}
    by_dynamo(Denoiser(), (torch.randn(1, 16000),), out, dynamic_shapes=({1: "samples"},), **ports)
    return {"audio": noise(1, 48000)}


class MessagePassing(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(128, 128) for _ in range(4))

    def forward(self, x, edges):
        source, target = edges[0], edges[1]
        index = target[:, None].expand(-1, 128)
        x = torch.zeros_like(x).scatter_add(0, index, self.layers[0](x)[source]).relu()
        x = torch.zeros_like(x).scatter_reduce(0, index, self.layers[1](x)[source], "amax").relu()
        return self.layers[3](x.index_add(0, target, self.layers[2](x)[source]).relu())


def gnn(out: Path) -> Feed:
    """A graph network, with sum, max and index_add reductions."""
    torch.manual_seed(0)
    model, args = MessagePassing(), (torch.randn(50, 128), torch.randint(50, (2, 300)))
    ports = {"input_names": ["x", "edges"], "output_names": ["y"]}
    by_dynamo(model, args, out, dynamic_shapes=({0: "nodes"}, {1: "links"}), **ports)
    return {"x": noise(5000, 128), "edges": np.random.default_rng(0).integers(0, 5000, (2, 40000))}


RECIPES: dict[str, Recipe] = {
    "cnn_qdq": quantised_cnn,
    "cnn_qdq_sym": partial(quantised_cnn, extra_options={"ActivationSymmetric": True}),
    "cnn_qop": partial(
        quantised_cnn,
        quant_format=quantization.QuantFormat.QOperator,
        activation_type=quantization.QuantType.QUInt8,
    ),
    "greedy_loop": greedy_loop,
    "stft_denoiser": stft_denoiser,
    "gnn": gnn,
}

if __name__ == "__main__":
    main(RECIPES, __doc__)
