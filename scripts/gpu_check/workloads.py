"""The default workloads of the package check. worker.py describes their interface, and runs each in its own process."""

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

Cases = Iterator[tuple[str, Callable[[], object]]]
_OPERATOR_SHARD_COUNT = 6
_SAMPLES_PER_OPERATOR = 2
_DTYPES = ("float32", "float16", "bfloat16")


def _import_torch() -> Any:
    """Import PyTorch, and select its deterministic algorithms, which also initialize the result of `torch.empty`."""
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    import torch

    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    return torch


def _train_model(model: Any, inputs: Any, dtype_name: str) -> object:
    """Run three optimizer steps, and return the losses and the final weights."""
    import torch

    model.cuda()
    optimizer, losses = torch.optim.AdamW(model.parameters()), []
    for _ in range(3):
        with torch.autocast("cuda", getattr(torch, dtype_name), enabled=dtype_name != "float32"):
            outputs = model(inputs.cuda())
        loss = (outputs[0] if isinstance(outputs, tuple) else outputs).float().sin().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss)
    return losses, model.state_dict()


def generate_attention_cases() -> Cases:
    torch = _import_torch()
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def train_transformer(backend: str, dtype_name: str) -> object:
        layer = torch.nn.TransformerEncoderLayer(256, nhead=4, dim_feedforward=1024, batch_first=True)
        with sdpa_kernel(getattr(SDPBackend, backend)):
            return _train_model(torch.nn.TransformerEncoder(layer, 2), torch.randn(8, 128, 256), dtype_name)

    for backend in ("MATH", "EFFICIENT_ATTENTION", "FLASH_ATTENTION", "CUDNN_ATTENTION"):
        # The last two backends support only 16-bit types.
        for dtype_name in _DTYPES[backend in ("FLASH_ATTENTION", "CUDNN_ATTENTION") :]:
            yield f"{backend} {dtype_name}", functools.partial(train_transformer, backend, dtype_name)


def generate_cudnn_cases() -> Cases:
    torch = _import_torch()
    nn = torch.nn

    def train_convolutions(dtype_name: str, memory_format: Any) -> object:
        layers = [nn.Conv2d(3, 64, 7, 2), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(64, 64, 3)]
        layers += [nn.Conv2d(64, 64, 3, groups=64), nn.ConvTranspose2d(64, 16, 4, 2), nn.Conv2d(16, 8, 1)]
        model = nn.Sequential(*layers).to(memory_format=memory_format)
        return _train_model(model, torch.randn(8, 3, 64, 64).to(memory_format=memory_format), dtype_name)

    def train_recurrent(layer_type: Any, dtype_name: str) -> object:
        return _train_model(layer_type(64, 128, 2), torch.randn(16, 8, 64), dtype_name)

    for dtype_name in _DTYPES:
        for layout in (torch.contiguous_format, torch.channels_last):
            yield f"convolution {dtype_name} {layout}", functools.partial(train_convolutions, dtype_name, layout)
        for layer_type in (nn.LSTM, nn.GRU):
            yield f"{layer_type.__name__} {dtype_name}", functools.partial(train_recurrent, layer_type, dtype_name)


def _generate_numerical_cases(library: Any, make_matrix: Callable[[str], Any], dtype_names: tuple[str, ...]) -> Cases:
    """Yield linear algebra and FFT cases for `library`, which has NumPy's interface."""
    operations = {
        "matmul": lambda matrix: matrix @ matrix,
        "solve": lambda matrix: library.linalg.solve(matrix, matrix.T),
        "cholesky": lambda matrix: library.linalg.cholesky(matrix @ matrix.conj().T),
        **{name: getattr(library.linalg, name) for name in ("inv", "qr", "svd", "eigh", "slogdet")},
        **{name: getattr(library.fft, name) for name in ("fft", "ifft2")},
        "fft of prime size": lambda matrix: library.fft.fft(matrix, 251),
        "rfft": lambda matrix: library.fft.rfft(matrix.real),
        "argsort": lambda matrix: library.argsort(matrix.real.flatten()),
        "sum": library.sum,
    }

    def apply_operation(name: str, dtype_name: str) -> object:
        return operations[name](make_matrix(dtype_name))

    for dtype_name in dtype_names:
        for name in operations:
            yield f"{name} {dtype_name}", functools.partial(apply_operation, name, dtype_name)


def _make_host_matrix(dtype_name: str) -> Any:
    import numpy

    return (numpy.random.default_rng(0).standard_normal((192, 192)) + 32 * numpy.eye(192)).astype(dtype_name)


def generate_linear_algebra_cases() -> Cases:
    torch = _import_torch()

    def make_matrix(dtype_name: str) -> Any:
        return torch.from_numpy(_make_host_matrix(dtype_name)).cuda()

    yield from _generate_numerical_cases(torch, make_matrix, ("float32", "float64", "complex64"))
    yield "sparse matmul", lambda: make_matrix("float32").relu().to_sparse_csr() @ make_matrix("float32")


def generate_nccl_cases() -> Cases:
    """With one rank, NCCL still loads all its kernels. It launches one only for a reduction that scales its input."""
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch = _import_torch()
    distributed = torch.distributed
    distributed.init_process_group("nccl", store=distributed.HashStore(), rank=0, world_size=1)

    def reduce_tensor(operation: Any, dtype_name: str) -> object:
        tensor = torch.randn(1 << 16, dtype=getattr(torch, dtype_name), device="cuda")
        distributed.all_reduce(tensor, operation)
        return tensor

    operations = {"sum": distributed.ReduceOp.SUM, "average": distributed.ReduceOp.AVG}
    operations["scaled sum"] = distributed._make_nccl_premul_sum(0.3)
    for name, operation in operations.items():
        for dtype_name in ("float32", "float16"):
            yield f"{name} {dtype_name}", functools.partial(reduce_tensor, operation, dtype_name)
    distributed.destroy_process_group()


def generate_graph_capture_cases() -> Cases:
    """Each case first uses its kernels during capture, when the driver rejects many calls."""
    torch = _import_torch()
    matrix = torch.randn(256, 256).cuda()
    # cuBLAS cannot create its handle during capture.
    torch.cuda.current_blas_handle()

    def capture_and_replay(operation: Callable[[Any], object]) -> object:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = operation(matrix)
        graph.replay()
        return result

    operations = {
        "tanh": torch.tanh,
        "softmax": lambda tensor: tensor.softmax(1),
        "sort": torch.sort,
        "layer_norm": lambda tensor: torch.nn.functional.layer_norm(tensor, (256,)),
        "matmul": lambda tensor: tensor.half() @ tensor.half(),
    }
    for name, operation in operations.items():
        yield name, functools.partial(capture_and_replay, operation)


def generate_profiler_cases() -> Cases:
    """CUPTI attaches before the first use of any kernel, and must report the same kernel names."""
    torch = _import_torch()
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])

    def train_with_profiler() -> object:
        with profiler:
            model = torch.nn.Sequential(torch.nn.Conv1d(4, 32, 3), torch.nn.GELU(), torch.nn.Linear(62, 8))
            return _train_model(model, torch.randn(8, 4, 64), "float16")

    def list_kernel_names() -> object:
        names = sorted(event.name for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA)
        if not names:
            raise RuntimeError("the profiler recorded no CUDA event")
        return names

    yield "training", train_with_profiler
    yield "kernel names", list_kernel_names


def generate_operator_cases(shard_index: int) -> Cases:
    """Yield the first samples of the operators in one shard of PyTorch's `op_db`."""
    torch = _import_torch()
    from torch.testing._internal.common_methods_invocations import op_db

    def apply_operator(operator: Any, dtype: Any, sample_index: int) -> object:
        torch.manual_seed(0)
        samples = list(zip(range(sample_index + 1), operator.sample_inputs("cuda", dtype), strict=False))
        # An operator with too few samples repeats its last one.
        _, sample = samples[-1]
        return operator(sample.input, *sample.args, **sample.kwargs)

    for operator in op_db[shard_index::_OPERATOR_SHARD_COUNT]:
        dtypes = operator.supported_dtypes("cuda")
        if not dtypes:
            continue
        dtype = torch.float32 if torch.float32 in dtypes else min(dtypes, key=str)
        for index in range(_SAMPLES_PER_OPERATOR):
            yield f"{operator.full_name} {index}", functools.partial(apply_operator, operator, dtype, index)


def generate_cupy_cases() -> Cases:
    import cupy

    def make_matrix(dtype_name: str) -> Any:
        return cupy.asarray(_make_host_matrix(dtype_name))

    yield from _generate_numerical_cases(cupy, make_matrix, ("float32", "complex128"))
    yield "cuRAND host interface", lambda: cupy.random.RandomState(0).standard_normal(4096)
    yield "cuRAND device interface", lambda: cupy.random.default_rng(0).gamma(2.0, size=4096)
    yield "cumsum", lambda: cupy.arange(1 << 16).cumsum()


def generate_jax_cases() -> Cases:
    # Autotuning selects algorithms by timing, and preallocation would starve the other workloads of GPU memory.
    os.environ.update(XLA_FLAGS="--xla_gpu_autotune_level=0", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    os.environ.setdefault("JAX_PLATFORMS", "cuda")
    import jax

    def make_matrix(dtype_name: str) -> Any:
        return jax.numpy.asarray(_make_host_matrix(dtype_name))

    def compute_loss(weights: Any) -> Any:
        images = jax.random.normal(jax.random.key(0), (4, 8, 32, 32))
        return jax.nn.softmax(jax.lax.conv(images, weights, (1, 1), "SAME")).std()

    yield from _generate_numerical_cases(jax.numpy, make_matrix, ("float32",))
    yield "top_k", lambda: jax.lax.top_k(make_matrix("float32").reshape(4, -1), 8)
    yield "convolution gradient", lambda: jax.jit(jax.grad(compute_loss))(jax.numpy.ones((8, 8, 3, 3)) / 72)


WORKLOADS: dict[str, Callable[[], Cases]] = {
    "attention": generate_attention_cases,
    "cudnn": generate_cudnn_cases,
    "linear-algebra": generate_linear_algebra_cases,
    "nccl": generate_nccl_cases,
    "graph-capture": generate_graph_capture_cases,
    "profiler": generate_profiler_cases,
    "cupy": generate_cupy_cases,
    "jax": generate_jax_cases,
    **{
        f"operators-{index}": functools.partial(generate_operator_cases, index)
        for index in range(_OPERATOR_SHARD_COUNT)
    },
}
