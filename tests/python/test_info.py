"""`python -m epifuse`, and the `info()` behind it."""

import os
import subprocess
import sys

import pytest
import torch

import epifuse

HOPPER = ("NVIDIA H100", "sm_90", 132, "tuned", "general products: cuBLASLt 13.1.0")
AMPERE = ("NVIDIA A100", "sm_80", 108, "general", "general products: cuBLASLt 13.1.0")


def report(**variables):
    """The lines that the command prints, by their first word."""
    command = [sys.executable, "-m", "epifuse"]
    text = subprocess.check_output(command, env=os.environ | variables, text=True)
    return dict(line.split(" ", 1) for line in text.splitlines())


def test_report():
    lines, info = report(), epifuse.info()
    assert lines["epifuse"] == epifuse.__version__
    assert lines["torch:"].split("+")[0] == torch.__version__.split("+")[0]
    assert lines["location:"] == os.path.dirname(epifuse.__file__)
    for key, device in info.devices.items():
        assert f"{device.isa}, {device.processors} processors, {device.path}" in lines[f"{key}:"]
    assert ("cuda:0:" in lines) != ("cuda:" in lines)


def test_says_why_the_isa_is_not_the_best():
    best = report(EPIFUSE_ISA="")["cpu:"]
    assert "EPIFUSE_ISA" not in best
    limited = report(EPIFUSE_ISA="portable")["cpu:"]
    assert ", portable, " in limited
    assert ("(limited by EPIFUSE_ISA)" in limited) == (", portable, " not in best)
    assert "ignored: this build has no 'sse9'" in report(EPIFUSE_ISA="sse9")["cpu:"]


def test_says_why_there_is_no_gpu():
    reason = report(CUDA_VISIBLE_DEVICES="")["cuda:"]
    assert reason.startswith("unavailable (")
    assert "NVIDIA driver" in reason or "built without CUDA, as " in reason


def test_lists_every_gpu_and_no_more(cuda):
    info = epifuse.info()
    assert len(info.devices) - 1 + len(info.unavailable) == torch.cuda.device_count()


@pytest.mark.parametrize("old", [0, 1, 2])
def test_an_old_gpu_does_not_hide_the_others(monkeypatch, old):
    cpu = epifuse._native.describe_device(None)
    refusal = f"CUDA device {old} is sm_75, and the oldest that works is sm_80"
    gpus = [HOPPER, AMPERE]
    gpus.insert(old, refusal)

    def describe(ordinal):
        answers = [*gpus, "there is no CUDA device 3: 3 are visible"]
        answer = cpu if ordinal is None else answers[ordinal]
        if isinstance(answer, str):
            raise RuntimeError(f"ef_describe_device: {answer}")
        return answer

    monkeypatch.setattr(epifuse._native, "describe_device", describe)
    info = epifuse.info()
    assert [device.isa for device in info.devices.values()][1:] == ["sm_90", "sm_80"]
    assert info.unavailable == {f"cuda:{old}": refusal}
    assert info.why_no_cuda == (refusal if old == 0 else None)
    assert "general path (our own plain products need sm_90; " in str(info)
