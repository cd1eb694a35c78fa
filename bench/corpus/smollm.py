"""Recreate the forms of SmolLM2-135M: python smollm.py DEST [NAME...]

All but smol30_fp16 are cut to two layers. The input is one step of decoding.
Needs fetch.py beside it, torch, transformers, onnxscript, onnxruntime-genai and huggingface_hub.
"""

from __future__ import annotations

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import torch
from fetch import Feed, Recipe, hub, main, noise

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = "config.json generation_config.json tokenizer.json tokenizer_config.json model.safetensors"
PAST = 8


def one_step(model: onnx.ModelProto) -> Feed:
    known: Feed = {
        "input_ids": np.array([[504]]),
        "attention_mask": np.ones((1, PAST + 1), np.int64),
        "position_ids": np.array([[PAST]]),
    }
    feed = {}
    for index, port in enumerate(model.graph.input):
        dtype = onnx.helper.tensor_dtype_to_np_dtype(port.type.tensor_type.elem_type)
        feed[port.name] = known.get(port.name, noise(1, 3, PAST, 64, seed=index).astype(dtype))
    return feed


def fused(precision: str, provider: str, layers: int, out: Path) -> Feed:
    """As ONNX Runtime GenAI's builder writes it."""
    files = [hub(REPO, file) for file in FILES.split()]
    with tempfile.TemporaryDirectory() as tmp:
        command = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
        command += ["-i", str(files[0].parent), "-o", tmp, "-c", f"{tmp}/cache"]
        command += ["-p", precision, "-e", provider]
        command += ["--extra_options", f"num_hidden_layers={layers}", "hf_token=false"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, cwd=tmp)
        model = onnx.load(f"{tmp}/model.onnx")
    onnx.save(model, out)
    return one_step(model)


class Step(torch.nn.Module):
    def __init__(self) -> None:
        from transformers import AutoModelForCausalLM

        super().__init__()
        self.llama = AutoModelForCausalLM.from_pretrained(
            REPO, num_hidden_layers=2, dtype=torch.float32
        )

    def forward(self, ids, mask, positions, k0, v0, k1, v1):
        from transformers import DynamicCache

        cache = DynamicCache()
        cache.update(k0, v0, 0)
        cache.update(k1, v1, 1)
        logits = self.llama(ids, mask, positions, cache, use_cache=True).logits
        return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))


def plain(opset: int | None, out: Path) -> Feed:
    """In standard operators, from the dynamo exporter."""
    slots = [f"{layer}.{part}" for layer in range(2) for part in ("key", "value")]
    tokens = torch.ones(1, 3).long(), torch.ones(1, 8).long(), torch.arange(5, 8)[None]
    torch.onnx.export(
        Step().eval(),
        (*tokens, *(torch.randn(1, 3, 5, 64) for _ in slots)),
        out,
        input_names=["input_ids", "attention_mask", "position_ids"]
        + [f"past_key_values.{slot}" for slot in slots],
        output_names=["logits", *(f"present.{slot}" for slot in slots)],
        dynamic_shapes=({1: "seq"}, {1: "total"}, {1: "seq"}, *({2: "past"} for _ in slots)),
        opset_version=opset,
        external_data=False,
        verbose=False,
    )
    return one_step(onnx.load(out))


RECIPES: dict[str, Recipe] = {
    "smol_fp32": partial(fused, "fp32", "cpu", 2),
    "smol_q4": partial(fused, "int4", "cpu", 2),
    "smol30_fp16": partial(fused, "fp16", "cuda", 30),
    "smol_plain": partial(plain, None),
    "smol_opset23": partial(plain, 23),
}

if __name__ == "__main__":
    main(RECIPES, __doc__)
