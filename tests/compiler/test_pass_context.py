"""`PassConfigKey` and `PassContext`: their checks, their scope, and how far they reach."""

import asyncio
import re
import sys
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest

import spoc
from spoc import PassConfigKey as Key, PassContext

pytestmark = pytest.mark.untimed

FAST = {Key.TL_ENABLE_FAST_MATH: True}
WIDTH = "__kernel void f(__global int* y) { y[0] = 8 * sizeof(spoc_index); }"


@pytest.fixture(autouse=True)
def never_warned(monkeypatch):
    monkeypatch.setattr("spoc.compiler.pass_context._warned", set())


def test_the_docs_table_is_the_enum():
    text = (Path(spoc.__file__).parent.parent / "docs" / "compile-options.md").read_text(encoding="utf-8")
    rows = [
        [cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if re.match(r"\| `[A-Z]", line)
    ]
    assert rows == [[f"`{key.name}`", f"`{key}`", f"`{key.default!r}`", key.scope, key.__doc__] for key in Key]
    assert (len(Key), sum(key.scope == "TileLang kernels" for key in Key)) == (32, 11)


def test_members_and_strings_mean_the_same():
    context = PassContext(config={"tl.enable_fast_math": np.True_, Key.TL_DYNAMIC_ALIGNMENT: 8})
    assert context == PassContext({"tl.dynamic_alignment": 8, **FAST})
    assert dict(context.config) == {"tl.enable_fast_math": True, "tl.dynamic_alignment": 8}
    assert (context["tl.dynamic_alignment"], context[Key.TIR_NOALIAS]) == (8, True)


@pytest.mark.parametrize(
    ("config", "kind", "message"),
    [
        ({"tl.enable_fastmath": True}, ValueError, "Did you mean 'tl.enable_fast_math'"),
        ({"TL_DISABLE_WGMMA": True}, ValueError, "Did you mean 'tl.disable_wgmma'"),
        ({"tirx.noalias": True}, ValueError, "Did you mean 'tir.noalias'"),
        ({3: True}, TypeError, "not 3"),
        ({"tl.enable_fast_math": "yes"}, TypeError, "tl.enable_fast_math must be True or False"),
        ({"tl.ptxas_register_usage_level": 11}, ValueError, "usage_level must be from 0 to 10"),
        ({"tl.ptxas_register_usage_level": True}, TypeError, "usage_level must be a whole number"),
        ({"tl.config_index_bitwidth": 16}, ValueError, "bitwidth must be 32 or 64"),
        ({"tl.dynamic_alignment": 24}, ValueError, "alignment must be a power of two"),
        ({"cuda.kernels_output_dir": None}, TypeError, "output_dir must be a folder"),
        ({"tir.add_lower_pass": ["strip"]}, TypeError, "add_lower_pass must be a list of functions"),
        ({"tl.layout_visualization_formats": "png,gif"}, ValueError, "formats must be text, png"),
        (["tl.enable_fast_math"], TypeError, "must be a dict"),
    ],
)
def test_a_bad_config_fails_at_once(config, kind, message):
    with pytest.raises(kind, match=message) as raised:
        PassContext(config=config)
    assert isinstance(raised.value, spoc.SpocError)


def test_an_inner_context_replaces_the_outer_and_an_exception_restores_it():
    with PassContext(FAST) as outer:
        with pytest.raises(KeyError), PassContext({Key.TIR_NOALIAS: False}):  # noqa: PT012
            assert PassContext.current()[Key.TL_ENABLE_FAST_MATH] is False
            raise KeyError
        assert PassContext.current() is outer
    assert not PassContext.current().config


def test_a_context_is_scoped_to_its_thread_or_task():
    seen = []

    async def task(context):
        with context:
            await asyncio.sleep(0)
            return PassContext.current() is context

    async def both():
        return await asyncio.gather(task(PassContext(FAST)), task(PassContext()))

    with PassContext(FAST):
        thread = threading.Thread(target=lambda: seen.append(dict(PassContext.current().config)))
        thread.start(), thread.join()
    assert (seen, asyncio.run(both())) == ([{}], [True, True])


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({Key.TL_FORCE_LET_INLINE: True}, "to_tilelang"),
        ({Key.TL_DISABLE_WGMMA: True}, "built-in operations"),
        ({Key.TL_PTXAS_REGISTER_USAGE_LEVEL: 3}, "no such flag"),
        ({Key.TL_ENABLE_PTXAS_VERBOSE_OUTPUT: True}, "no such flag"),
        ({Key.TIR_NOALIAS: False}, "does not use spoc_restrict"),
        ({Key.TL_LAYOUT_VISUALIZATION_ENABLE: True}, "OWNED_ROW"),
        ({Key.TL_LAYOUT_VISUALIZATION_FORMATS: "svg"}, "visualization_enable is not True"),
    ],
)
def test_a_key_that_cannot_act_warns_once_by_name(cpu, config, reason):
    with warnings.catch_warnings(record=True) as caught, PassContext(config):
        warnings.simplefilter("always")
        spoc.compile_kernel(cpu, WIDTH, "f"), spoc.compile_kernel(cpu, WIDTH, "f", {"AGAIN": 1})
    (warning,) = caught
    assert re.match(f"{next(iter(config))} .*{reason}", str(warning.message))
    assert (warning.category, warning.filename) == (spoc.SpocWarning, __file__)


@pytest.mark.parametrize("key", [Key.TL_DISABLE_TMA_LOWER, Key.TL_DISABLE_DYNAMIC_TAIL_SPLIT, Key.TIR_DISABLE_CSE])
def test_an_operation_warns_of_a_key_that_it_has_no_use_for(cpu, key):
    with pytest.warns(spoc.SpocWarning, match=key.value), PassContext({key: True}):
        spoc.ops.softmax(spoc.zeros(cpu, (4, 4)))


def width_of(kernel, device, **launch):
    y = spoc.zeros(device, 1, "int32")
    kernel(y, **launch)
    return y.tolist()[0]


def test_pass_configs_replace_the_context_and_raw_flags_reach_the_compiler(device):
    with PassContext({Key.TL_CONFIG_INDEX_BITWIDTH: 64}):
        kernels = [spoc.compile_kernel(device, WIDTH, "f", pass_configs=configs) for configs in (None, {})]
    source = "__kernel void f(__global int* y) { y[0] = N; }"
    kernels += [spoc.compile_kernel(device, source, "f", compiler_options=flags) for flags in (["-DN=5"], "-DN=6")]
    assert [width_of(kernel, device, grid=1, block=1) for kernel in kernels] == [64, 32, 5, 6]
    with pytest.raises(spoc.CompileError):
        spoc.compile_kernel(device, WIDTH, "f", compiler_options=["--no-such-flag"])


def test_a_header_that_a_raw_flag_finds_is_never_stale(one_device, tmp_path):
    source, widths = '#include "n.h"\n__kernel void f(__global int* y) { y[0] = N; }', []
    for number in (1, 2):
        (tmp_path / "n.h").write_text(f"#define N {number}\n")
        kernel = spoc.compile_kernel(one_device, source, "f", compiler_options=[f"-I{tmp_path}"])
        widths.append(width_of(kernel, one_device, grid=1, block=1))
    assert widths == [1, 2]


def problem_expecting(bits, params):
    return spoc.Problem(WIDTH, "f", [np.zeros(1, np.int32)], params, grid=1, block=1, expected={0: np.int32([bits])})


def test_options_reach_workers_and_the_stores_key(one_device, new_tuner, tmp_path):
    tuner, problem = new_tuner(one_device), problem_expecting(64, {"A": [1]})
    with PassContext({Key.TL_CONFIG_INDEX_BITWIDTH: 64}):
        result = tuner.tune(problem)
    assert width_of(result.kernel, one_device) == 64
    with PassContext({Key.TL_CONFIG_INDEX_BITWIDTH: 64, Key.CUDA_KERNELS_OUTPUT_DIR: tmp_path}):
        assert tuner.tune(problem).from_cache
    with PassContext({Key.TIR_ADD_LOWER_PASS: [lambda text: text.replace("8 *", "16 *")]}):
        assert not tuner.tune(problem).from_cache
    with pytest.raises(spoc.TuningError, match="is 32"):
        tuner.tune(problem)


def test_an_option_can_be_tuned(one_device, new_tuner):
    result = new_tuner(one_device).tune(problem_expecting(64, {Key.TL_CONFIG_INDEX_BITWIDTH: [32, 64]}))
    assert [trial.status for trial in result.trials] == ["wrong_result", "ok"]
    assert (result.best.params, width_of(result.kernel, one_device)) == ({"tl.config_index_bitwidth": 64}, 64)
    with pytest.raises(spoc.ArgumentError, match=r"Did you mean 'tl\.enable_fast_math'"):
        problem_expecting(64, {"tl.fast_math": [False, True]})
    with pytest.raises(spoc.ArgumentError, match="32 or 64"):
        problem_expecting(64, {"tl.config_index_bitwidth": [32, 48]})


def test_a_built_function_sees_the_context_in_its_worker(one_device, new_tuner):
    y = spoc.zeros(one_device, 1, "int32")

    def build(params):
        return lambda: spoc.compile_kernel(y.device, WIDTH, "f")(y, grid=1, block=1) or y

    with PassContext({Key.TL_CONFIG_INDEX_BITWIDTH: 64}):
        result = new_tuner(one_device).tune(
            spoc.Problem(build=build, params={"A": [1]}, key=1, expected=np.int32([64]))
        )
    assert result.kernel().tolist() == [64]


def test_autotune_and_operations_follow_the_context(one_device, new_tuner):
    kernel = spoc.autotune(WIDTH, "f", {"A": [1]}, 1, 1, tuner=new_tuner(one_device, enable_tuning=False))
    x, plus_becomes_minus = (
        spoc.to_device(one_device, np.float32([3])),
        lambda text: text.replace("0 + operand", "0 - operand"),
    )
    with PassContext({Key.TL_CONFIG_INDEX_BITWIDTH: 64, Key.TIR_ADD_LOWER_PASS: [plus_becomes_minus]}):
        assert (width_of(kernel, one_device), spoc.ops.elementwise("a + b", a=x, b=1).tolist()) == (64, [2])
    assert (width_of(kernel, one_device), spoc.ops.elementwise("a + b", a=x, b=1).tolist()) == (32, [4])


def test_to_tilelang_needs_tilelang(monkeypatch):
    monkeypatch.setitem(sys.modules, "tilelang", None)
    with pytest.raises(spoc.UnavailableError, match="pip install tilelang"):
        PassContext(FAST).to_tilelang()
