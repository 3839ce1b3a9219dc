"""A fast form that is wrong, or cannot be built, gives way to the next, and the user is told once."""

import io
import sys
from contextlib import ExitStack, contextmanager, redirect_stderr
from types import SimpleNamespace
from unittest import mock

import pytest
import simulated
import tiny
import torch
import torch.distributed as dist
from engine.test_gpu_jobs import STEP, assert_bfloat16_step, job_in
from simulated import on_device
from support import DP2, ONE, flags
from torch.nn import attention as torch_attention
from torch.nn import functional
from watch import small_dense_blocks, watching

from archspan.ops import attention, forms, fusion
from archspan.ops.attention import Tree
from archspan.ops.attention.gpu_kernels import Cudnn, Flash
from archspan.ops.norm import rms_norm
from archspan.verify import verify_model
from ops.test_ops import assert_attention

pytestmark = pytest.mark.xdist_group("simulated jobs")


@contextmanager
def warnings_printed():
    """Gives a list, which afterwards holds the lines about forms that a user would have seen."""
    lines = []
    forms.forget()
    with redirect_stderr(io.StringIO()) as stderr:
        yield lines
    lines += [line for line in stderr.getvalue().splitlines() if "gives way" in line]
    forms.forget()


def scaled(function, index):
    """One of its results is a tenth too large."""

    def wrong(*arguments, **options):
        results = list(function(*arguments, **options))
        results[index] = results[index] * 1.1
        return tuple(results)

    return wrong


def wrong_region(name):
    real = torch.compile

    def compile_wrongly(function, **options):
        compiled = real(function, **options)
        return scaled(compiled, 0) if function.__name__ == name else compiled

    return mock.patch("torch.compile", compile_wrongly)


def wrong_expert_gradients():
    real = functional.grouped_mm
    return mock.patch.object(
        functional, "grouped_mm", lambda a, b, offs: real(a, b, offs=offs) * (1.1 if b.dim() == 2 else 1)
    )


FAULTS = {
    "cuDNN forward": (
        lambda: mock.patch.object(Cudnn, "forward", scaled(Cudnn.forward, 0)),
        "attention: cuDNN gives way to flash (Mismatch: result 0",
    ),
    "cuDNN backward": (
        lambda: mock.patch.object(Cudnn, "backward", scaled(Cudnn.backward, 1)),
        "attention: cuDNN gives way to flash (Mismatch: result 2",
    ),
    "cuDNN cannot be built": (
        lambda: mock.patch.object(
            Cudnn, "forward", side_effect=RuntimeError("No execution plan.\nAt length.")
        ),
        "attention: cuDNN gives way to flash (RuntimeError: No execution plan.).",
    ),
    "a compiled backward": (
        lambda: wrong_region("gated_backward"),
        "gated: torch.compile gives way to its plain definition (Mismatch: result 1",
    ),
    "grouped_mm backward": (
        wrong_expert_gradients,
        "experts: grouped_mm gives way to its plain definition (Mismatch: result 2",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
@on_device(eager=True)
def test_a_bad_kernel_gives_way_at_start_up_and_the_step_is_right(tmp_path, fault):
    job, (plant, expected) = job_in(tmp_path), FAULTS[fault]
    with warnings_printed() as lines, plant(), watching() as reports:
        run = job.train(*STEP, model="qwen3-moe")
    assert len(lines) == 1 and lines[0].startswith(expected), lines
    assert not reports[0].late_choices
    assert_bfloat16_step(run, job.model("qwen3-moe"))


_planted = ExitStack()


def spoil_flash_on_the_last_rank():
    forms.forget()
    real = Flash.backward

    def backward(*arguments):
        is_last = dist.get_rank() == dist.get_world_size() - 1
        return (scaled(real, 2) if is_last else real)(*arguments)

    _planted.enter_context(mock.patch.object(Flash, "backward", backward))


def repair():
    _planted.close()
    forms.forget()


@pytest.mark.parametrize("layout", [DP2], ids=str)
@on_device(eager=True)
def test_the_controller_tells_of_another_ranks_kernel(tmp_path, layout):
    job = job_in(tmp_path)
    simulated.run_on_ranks(layout, spoil_flash_on_the_last_rank)
    try:
        with warnings_printed() as lines:
            run = job.train(*STEP, *flags(layout), model="llama")
    finally:
        simulated.run_on_ranks(layout, repair)
    assert len(lines) == 1 and lines[0].startswith(
        "attention: flash gives way to matmuls (Mismatch: result 3"
    )
    assert_bfloat16_step(run, job.model("llama"))


def compile_everything_and_fail():
    forms.forget()
    _planted.enter_context(mock.patch.object(fusion, "CPU_MIN_ELEMENTS", 0))
    fails_when_called = mock.Mock(side_effect=OSError("No compiler."))
    _planted.enter_context(mock.patch.object(fusion, "Compiled", return_value=fails_when_called))


@pytest.mark.parametrize("command", ["train", "verify"])
@pytest.mark.parametrize("layout", [ONE, pytest.param(DP2, marks=pytest.mark.slow)], ids=str)
def test_on_a_cpu_one_line_comes_at_first_use(job, model, shared_ranks, caplog, layout, command):
    forms.forget()
    shared_ranks.run(layout, compile_everything_and_fail)
    try:
        if command == "train":
            job.train("trainer.steps=2", *flags(layout))
        else:
            assert all(check.passed for check in verify_model(str(model("llama")), layout))
    finally:
        shared_ranks.run(layout, repair)
    (line,) = [message for message in caplog.messages if "gives way" in message]
    assert line.endswith("torch.compile gives way to its plain definition (OSError: No compiler.).")


def test_a_check_draws_from_no_global_generator():
    hidden, weight = torch.randn(9, 16), torch.randn(16)
    state = torch.get_rng_state()
    forms.forget()
    with (
        mock.patch.object(fusion, "CPU_MIN_ELEMENTS", 0),
        mock.patch("torch.compile", lambda region, **_: region),
    ):
        rms_norm(hidden, weight, 0.1)
    assert [choice.form for choice in forms.choices] == ["torch.compile"]
    forms.forget()
    assert torch.equal(torch.get_rng_state(), state)


@contextmanager
def flash_3(wrong_head_dim=None):
    """A stand-in, registered as torch's own is. Gives the head sizes that it has been called with."""
    calls, real = [], Flash.forward

    def forward(kernel, query, *rest):
        calls.append(query.shape[-1])
        return (scaled(real, 0) if query.shape[-1] == wrong_head_dim else real)(kernel, query, *rest)

    def activate():
        patch = mock.patch.object(Flash, "forward", forward)
        patch.start()
        return SimpleNamespace(remove=patch.stop)

    with (
        mock.patch.dict(sys.modules["torch.nn.attention._registry"]._FLASH_ATTENTION_IMPLS),
        mock.patch.object(attention, "_is_installed", lambda module: True),
        small_dense_blocks(),
    ):
        torch_attention.register_flash_attention_impl("FA3", register_fn=activate)
        try:
            yield calls
        finally:
            if torch_attention.current_flash_attention_impl():
                torch_attention.restore_flash_attention_impl()


def attend(head_dim):
    assert_attention([Tree(30, (Tree(9), Tree(20)))], None, (), (2, 2), (head_dim, head_dim), torch.bfloat16)


@on_device(eager=True)
def test_flash_3_is_taken_where_it_is_installed():
    with warnings_printed() as lines, flash_3() as calls:
        attend(64)
        assert torch_attention.current_flash_attention_impl() == "FA3"
        assert [choice.form for choice in forms.choices if choice.operation == "attention"] == ["FA3"]
    assert calls and not lines


@on_device(eager=True)
def test_flash_3_is_gone_for_good_once_it_fails():
    """It serves the whole process, so keeping it for one head size would keep it for the other."""
    with warnings_printed() as lines, flash_3(wrong_head_dim=128):
        for head_dim in (64, 128, 64, 128):
            attend(head_dim)
        assert torch_attention.current_flash_attention_impl() is None
        assert {choice.form for choice in forms.choices if choice.operation == "attention"} == {"cuDNN"}
    assert len(lines) == 1 and lines[0].startswith("attention: FA3 gives way to cuDNN (Mismatch")


@pytest.mark.slow
def test_a_machine_without_a_compiler_trains_alike(job, tmp_path):
    source = tiny.write(
        "llama", tmp_path / "wide", hidden_size=512, intermediate_size=2048, num_hidden_layers=1
    )
    options = (f"model.path={source}", "trainer.steps=2", "trainer.prompts_per_step=10")
    environment = {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    output = job.start(*options, name="plain", env=environment).finish()
    assert output.count("gives way") == 1 and "compiler" in output and len(output.splitlines()) < 10, output
    expected = job.train(*options).column("actor/grad_norm")
    assert job.run("plain").column("actor/grad_norm") == pytest.approx(expected, rel=1e-3)
