"""Against the real TileLang. Opt in: pip install tilelang, then SPOC_TEST_TILELANG=1 pytest tests/test_tilelang.py."""

import os
import warnings

import pytest

import spoc
from spoc import PassConfigKey as Key

pytestmark = pytest.mark.skipif(not os.environ.get("SPOC_TEST_TILELANG"), reason="needs SPOC_TEST_TILELANG=1")


def generated_code(configs):
    import tilelang
    import tilelang.language as T

    @T.prim_func
    def turn(x: T.Tensor((64, 64), "float32"), y: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((64, 64), "float32")
            for i, j in T.Parallel(64, 64):
                tile[i, j] = x[i, j]
            for i, j in T.Parallel(64, 64):
                y[i, j] = tile[j, i]

    target = tilelang.tvm.target.Target({"kind": "cuda", "arch": "sm_90"})
    with tilelang.tvm.transform.PassContext(config=configs), target:
        return tilelang.lower(turn, target=target).kernel_source


def test_a_key_changes_the_generated_code():
    contexts = (spoc.PassContext({Key.TL_DISABLE_THREAD_STORAGE_SYNC: is_off}) for is_off in (False, True))
    assert ["__syncthreads" in generated_code(context.to_tilelang()) for context in contexts] == [True, False]


@pytest.mark.parametrize("flips", [False, True])
def test_every_key_is_accepted_or_named_in_a_warning(monkeypatch, tmp_path, flips):
    monkeypatch.setattr("spoc.compiler.pass_context._warned", set())
    monkeypatch.chdir(tmp_path)
    config = {key: not key.default if flips and isinstance(key.default, bool) else key.default for key in Key}
    config |= {Key.TL_PTXAS_REGISTER_USAGE_LEVEL: 5, Key.TIR_ADD_LOWER_PASS: [str.strip]}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        configs = spoc.PassContext(config).to_tilelang()
    said = " ".join(str(warning.message) for warning in caught)
    assert [key for key in Key if not {key, key.replace("tir.", "tirx.")} & configs.keys() and key not in said] == []
    assert "__global__" in generated_code(configs)
