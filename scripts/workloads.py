"""Short workloads of public packages on the first GPU, for the benchmark: `python workloads.py PACKAGE`.

Run it with a Python that has the package. It prints JSON with the CPU seconds of the startup and of the workload, and
the workload's wall time. Each function prepares on the CPU and returns the workload. On the test bed, no kernel runs,
so the results of a workload are meaningless.
"""

import importlib.util
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

Workload = Callable[[], object]


def prepare_transformer_step() -> Workload:
    """Prepare one training step."""
    import torch

    torch.manual_seed(0)
    vocabulary, width = 1000, 128
    layer = torch.nn.TransformerEncoderLayer(width, nhead=4, dim_feedforward=4 * width, batch_first=True)
    encoder = torch.nn.TransformerEncoder(layer, num_layers=2)
    model = torch.nn.Sequential(torch.nn.Embedding(vocabulary, width), encoder, torch.nn.Linear(width, vocabulary))
    optimizer = torch.optim.AdamW(model.parameters())

    def run_workload() -> None:
        model.cuda()
        tokens = torch.randint(vocabulary, (8, 65), device="cuda")
        loss = torch.nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        torch.cuda.synchronize()

    return run_workload


def prepare_decoder_layer() -> Workload:
    """Prepare vLLM's kernels for one decoder layer. Its engine needs kernel results, so it fails on the test bed."""
    import torch

    package = Path(importlib.util.find_spec("vllm").origin).parent
    for library in ("_C_stable_libtorch", "_moe_C_stable_libtorch", "vllm_flash_attn/_vllm_fa3_C"):
        torch.ops.load_library(package / f"{library}.abi3.so")
    tokens, heads, head_size = 64, 8, 128
    # The flash attention operator has no default arguments.
    attention = dict.fromkeys(argument.name for argument in torch.ops._vllm_fa3_C.fwd.default._schema.arguments[3:])
    attention |= dict.fromkeys(("softmax_scale", "is_causal", "num_splits", "cp_world_size"), 1)
    attention |= dict.fromkeys(("softcap", "is_rotary_interleaved", "sm_margin", "cp_rank"), 0)
    attention |= dict.fromkeys(("window_size_left", "window_size_right"), -1)
    attention |= dict.fromkeys(("max_seqlen_q", "max_seqlen_k"), tokens)

    def run_workload() -> None:
        hidden = torch.ones(tokens, heads * head_size, dtype=torch.bfloat16, device="cuda")
        query, key = torch.empty_like(hidden), torch.empty_like(hidden)
        torch.ops._C.rms_norm(query, hidden, hidden[0], 1e-6)
        positions = torch.arange(tokens, device="cuda")
        torch.ops._C.rotary_embedding(positions, query, key, head_size, hidden[:, :head_size].contiguous(), True)
        by_head = [tensor.view(tokens, heads, head_size) for tensor in (query, key, hidden)]
        bounds = torch.tensor([0, tokens], dtype=torch.int32, device="cuda")
        torch.ops._vllm_fa3_C.fwd(*by_head, **attention | {"cu_seqlens_q": bounds, "cu_seqlens_k": bounds})
        torch.ops._C.silu_and_mul(query, hidden.repeat(1, 2))
        torch.ops._moe_C.moe_sum(by_head[2], torch.empty_like(by_head[2][:, 0]))
        torch.cuda.synchronize()

    return run_workload


def prepare_tree_prediction() -> Workload:
    """Prepare a prediction. The model is trained on the CPU, because training on the GPU needs kernel results."""
    import numpy
    import xgboost

    features = numpy.random.default_rng(0).random((1000, 20), dtype=numpy.float32)
    data = xgboost.DMatrix(features, features[:, 0] > 0.5)
    model = xgboost.train({"objective": "binary:hinge", "nthread": 1}, data, num_boost_round=10)

    def run_workload() -> None:
        model.set_param({"device": "cuda"})
        model.predict(xgboost.DMatrix(features))

    return run_workload


def prepare_block_inference() -> Workload:
    """Prepare the creation of a session and one run of a feed-forward block."""
    import numpy
    import onnx.parser
    import onnxruntime

    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 20]>
        block (float[64, 64] x, float[64] scale) => (float[64, 64] y) {
            normal = LayerNormalization(x, scale)
            wide = MatMul(normal, x)
            active = Gelu(wide)
            turned = Transpose(active)
            summed = Add(turned, x)
            y = Softmax(summed)
        }""").SerializeToString()
    inputs = {"x": numpy.ones((64, 64), numpy.float32), "scale": numpy.ones(64, numpy.float32)}
    return lambda: onnxruntime.InferenceSession(model, providers=["CUDAExecutionProvider"]).run(None, inputs)


def prepare_layer_quantization() -> Workload:
    """Prepare the quantization of a layer to 4 bits, and one forward pass."""
    import bitsandbytes
    import torch

    layer = bitsandbytes.nn.Linear4bit(1024, 1024, compute_dtype=torch.float16, quant_type="nf4")

    def run_workload() -> None:
        layer.cuda()(torch.ones(8, 1024, dtype=torch.float16, device="cuda"))
        torch.cuda.synchronize()

    return run_workload


WORKLOADS = {
    "torch": prepare_transformer_step,
    "vllm": prepare_decoder_layer,
    "xgboost": prepare_tree_prediction,
    "onnxruntime-gpu": prepare_block_inference,
    "bitsandbytes": prepare_layer_quantization,
}


def main() -> None:
    run_workload = WORKLOADS[sys.argv[1]]()
    start_seconds, wall_start = time.process_time(), time.perf_counter()
    run_workload()
    work_seconds, wall_seconds = time.process_time() - start_seconds, time.perf_counter() - wall_start
    print(json.dumps({"start": start_seconds, "work": work_seconds, "work_wall": wall_seconds}))


if __name__ == "__main__":
    main()
