"""Peaks and memory."""

import contextlib
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import hookloop
import support
from hookloop_throughput import Throughput, _peaks
from hookloop_throughput._peaks import listed_peak, matmul_dtype, measured_peak

CPU, CUDA = torch.device("cpu"), torch.device("cuda")


@pytest.mark.parametrize(
    ("name", "kind", "tflops"),
    [
        ("NVIDIA A10", "bf16", 125),
        ("NVIDIA A100-SXM4-80GB", "bf16", 312),
        ("NVIDIA A100-PCIE-40GB", "tf32", 156),
        ("NVIDIA A100 80GB PCIe", "fp32", 19.5),
        ("NVIDIA L4", "bf16", 121),
        ("NVIDIA L40", "bf16", 181),
        ("NVIDIA L40S", "bf16", 362),
        ("NVIDIA H100 80GB HBM3", "bf16", 989.4),
        ("NVIDIA H100 PCIe", "bf16", 756),
        ("NVIDIA H100 NVL", "bf16", 835.5),
        ("NVIDIA H200", "fp16", 989.4),
        ("NVIDIA B200", "bf16", 2250),
        ("NVIDIA GB200", "bf16", 2500),
        ("Tesla T4", "fp16", 65),
        ("Tesla V100-SXM2-16GB", "fp16", 125),
        ("AMD Instinct MI300X", "bf16", 1300),
    ],
)
def test_a_listed_device_is_told_from_its_namesakes(name, kind, tflops):
    assert listed_peak(name, kind) == pytest.approx(tflops * 1e12)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("NVIDIA A10G", "bf16"),
        ("NVIDIA RTX A4000", "bf16"),
        ("NVIDIA H200 NVL", "bf16"),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "bf16"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", "bf16"),
        ("Tesla V100S-PCIE-32GB", "fp16"),
        ("Tesla T4", "bf16"),
        ("NVIDIA H200", "fp64"),
    ],
)
def test_a_near_miss_is_unknown(name, kind):
    assert listed_peak(name, kind) is None


def test_the_readme_has_the_figures_of_the_table_each_with_a_source():
    readme = (support.ROOT / "plugins/throughput/README.md").read_text()
    lines = re.findall(r"^\| [^|]+ \|((?: [\d.]* ?\|){4}) \d[\d, ]* \|$", readme, re.MULTILINE)
    figures = [[cell.strip() for cell in line.split("|")[:4]] for line in lines]
    assert figures == [[str(n or "") for n in peaks] for peaks in _peaks._TABLE.values()]


@pytest.mark.parametrize(
    ("weights", "precision", "kind"),
    [
        (torch.float32, "fp32", "fp32"),
        (torch.float32, "fp16", "fp16"),
        (torch.bfloat16, "fp32", "bf16"),
        (torch.float64, "fp32", "fp64"),
    ],
)
def test_the_type_is_that_of_autocast_else_of_the_weights(weights, precision, kind):
    assert matmul_dtype(nn.Linear(1, 1, dtype=weights), precision, CPU) == kind


@pytest.mark.parametrize(
    ("setting", "capability", "kind"),
    [("highest", (8, 0), "fp32"), ("high", (8, 0), "tf32"), ("high", (7, 5), "fp32")],
)
def test_tf32_counts_where_it_is_on_and_the_device_has_it(monkeypatch, setting, capability, kind):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision(setting)
        assert matmul_dtype(nn.Linear(1, 1), "fp32", CUDA) == kind


@pytest.mark.parametrize(("largest", "peak"), [(8192, 1e10), (256, 5e9), (0, None)])
def test_measuring_finds_the_rate_of_the_products_that_fit(monkeypatch, largest, peak):
    elapsed = [0.0]

    def product(left, right, out):
        size = len(left)
        if size > largest:
            raise torch.OutOfMemoryError
        elapsed[0] += 2 * size**3 / (5e9 if size == 256 else 1e10) / 1000

    monkeypatch.setattr(torch, "randn", lambda *shape, **_: torch.empty(shape))
    monkeypatch.setattr(torch, "mm", product)
    monkeypatch.setattr(_peaks, "synchronized_time", lambda device: elapsed[0])
    assert measured_peak(CPU, "fp32") == (peak and pytest.approx(1000 * peak))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_measuring_leaves_the_training_as_it_was(device):
    def train(**plugins):
        counter = support.plugin(on_batch_end=lambda run: run.count("tokens", 8))
        task, sections = support.Regression(dropout=0.5), {"plugins": plugins}
        return support.train(task, counter, steps=5, device=device, sections=sections)

    plain, measured = train(), train(throughput={"peak_flops": "measure"})
    assert torch.equal(support.weights(plain), support.weights(measured))
    assert measured.metrics["perf/mfu"] > 0


def test_measuring_draws_from_no_generator_of_the_run():
    before = torch.get_rng_state()
    assert measured_peak(CPU, "bf16") > 0
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("value", [312, 0, -1e12, float("inf"), float("nan"), "fast"])
def test_a_wrong_peak_is_refused(value):
    with pytest.raises(hookloop.ConfigError, match="peak_flops"):
        support.train(steps=1, sections={"plugins": {"throughput": {"peak_flops": value}}})


def test_a_peak_in_tflops_gets_the_fix():
    with pytest.raises(ValueError, match="write 312e12"):
        Throughput(peak_flops=312)


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs Linux")
def test_peak_memory_on_the_cpu_is_the_kernels_figure():
    run = support.train(None, Throughput(), steps=1)
    kib = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    assert run.metrics["perf/peak_memory_gib"] == pytest.approx(kib / 2**20, rel=0.05)


@pytest.mark.cuda
def test_peak_memory_on_cuda_has_what_a_step_allocated():
    def allocate():
        torch.empty(2**30, dtype=torch.uint8, device="cuda")

    torch.cuda.reset_peak_memory_stats()
    hog = support.plugin(on_step_start=allocate)
    run = support.train(None, Throughput(), hog, steps=1, device="cuda")
    assert 1 <= run.metrics["perf/peak_memory_gib"] < 1.5
