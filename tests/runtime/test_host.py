"""Living inside other programs: threads, forks, limits and the floating-point mode."""

import ctypes
import ctypes.util
import multiprocessing
import os
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl
from support import assert_same_bits, leaves, run_python, threads, workload
from support.kernel_calls import ENTRIES, kernel_calls
from support.models import model, random_input

import cyops
from cyops._kernels import AVAILABLE_ISAS, ISA, host
from cyops._threads import cpu_quota

needs_openmp = pytest.mark.skipif(not host.OPENMP, reason="built without OpenMP")
needs_linux = pytest.mark.skipif(platform.system() != "Linux", reason="uses Linux's interfaces")
needs_shared_openmp = pytest.mark.skipif(
    not host.OPENMP or sys.platform == "win32", reason="needs an OpenMP library that others can see"
)
PRINT_THREADS = "import cyops; print(cyops.get_num_threads())"


def test_the_workload_reaches_every_kernel():
    with kernel_calls() as calls:
        workload.run_all()
    only_for_tests, only_for_pytorch = {"assign", "bare_product", "fma_loop"}, "padded_ctc_"
    missed = ENTRIES - only_for_tests - {name for name, _ in calls}
    assert {name for name in missed if not name.startswith(only_for_pytorch)} == set()


@pytest.mark.slow
@pytest.mark.parametrize(
    "method", sorted({"fork", "spawn"} & {*multiprocessing.get_all_start_methods()})
)
def test_children_started_after_a_threaded_call_work(method):
    run_python(f"""
        import multiprocessing, cyops
        from support import workload
        from support import assert_same_bits
        cyops.set_num_threads(3)
        want = workload.run_all()
        with multiprocessing.get_context("{method}").Pool(2) as pool:
            for got in pool.map(workload.run_all, range(3)):
                assert_same_bits(got, want)
        assert_same_bits(workload.run_all(), want)
    """)


def test_python_threads_share_a_layer():
    want = workload.run_all()
    with threads(2), ThreadPoolExecutor(6) as pool:
        for got in pool.map(workload.run_all, range(12)):
            assert_same_bits(got, want)


def test_threads_may_end_after_leading_a_team():
    code = """
        import faulthandler, threading, numpy as np, cyops
        faulthandler.enable()  # Windows would let a fault in an ending thread pass unseen
        cyops.set_num_threads(2)
        layer, x = cyops.LSTM(64, 128, bidirectional=True), np.ones((40, 8, 64), np.float32)
        results = []
        for _ in range(30):
            group = [threading.Thread(target=lambda: results.append(layer(x)[0])) for _ in range(6)]
            for thread in group:
                thread.start()
            for thread in group:
                thread.join()
        assert len(results) == 180 and (np.array(results) == layer(x)[0]).all()
    """
    assert "fatal exception" not in run_python(code).stderr


def test_a_call_sees_old_or_new_weights_never_a_mixture(rng):
    layer = model("gru-both-ways", 40, 64)
    x, _ = random_input(rng, layer, [40])
    versions = [{name: w * scale for name, w in layer.state_dict().items()} for scale in (1, -1)]

    def swap_and_run(turn):
        layer.load_state_dict(versions[turn % 2])
        return layer(x)[0].tobytes()

    allowed = {swap_and_run(0), swap_and_run(1)}
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(swap_and_run, range(60))) <= allowed


@pytest.mark.parametrize("limit", [{"OMP_THREAD_LIMIT": "3"}, {"OMP_DYNAMIC": "true"}])
def test_fewer_threads_than_asked_for(limit):
    code = """
        import os
        from support import workload
        from support.models import both_passes, model
        from support import assert_same_on_any_threads
        layer = model("gru-activations", 100, 150)
        def train():
            return both_passes(layer, workload.X, workload.LENGTHS, None)
        for call in (workload.run_all, train):
            assert_same_on_any_threads(call, may_run_alone="OMP_DYNAMIC" in os.environ)
    """
    run_python(code, **limit)


@needs_openmp
def test_the_thread_count_is_for_the_whole_process():
    with threads(5), ThreadPoolExecutor(1) as pool:
        assert cyops.get_num_threads() == pool.submit(cyops.get_num_threads).result() == 5


@pytest.mark.parametrize(
    ("n", "error"), [(0, ValueError), (10**6, ValueError), (2.0, TypeError), (None, TypeError)]
)
def test_bad_thread_counts(n, error):
    before = cyops.get_num_threads()
    with pytest.raises(error, match="n must be"):
        cyops.set_num_threads(n)
    assert cyops.get_num_threads() == before


@needs_shared_openmp
def test_threadpoolctl_limits_apply():
    with threads(1000):
        for limit in (1, host.openmp_limit() + 1, host.openmp_limit()):
            with threadpoolctl.threadpool_limits(limit):
                if limit != host.processor_count():  # that one looks like no limit at all
                    assert cyops.get_num_threads() == limit
        assert cyops.get_num_threads() == 1000


@needs_shared_openmp
def test_the_later_of_a_limit_and_set_num_threads_wins():
    code = """
        import cyops, threadpoolctl
        cyops.set_num_threads(4)
        with threadpoolctl.threadpool_limits(2):
            assert cyops.get_num_threads() == 2
            cyops.set_num_threads(3)
            assert cyops.get_num_threads() == 3
            with threadpoolctl.threadpool_limits(1):
                assert cyops.get_num_threads() == 1
        assert cyops.get_num_threads() == 3
    """
    run_python(code, OMP_NUM_THREADS="8")


@needs_shared_openmp
def test_a_limit_that_is_set_again_after_set_num_threads_applies():
    code = """
        import cyops
        from cyops._kernels import host
        from threadpoolctl import threadpool_limits
        with threadpool_limits(1):
            cyops.set_num_threads(2)
            assert (cyops.get_num_threads(), host.openmp_limit()) == (2, 1)
            with threadpool_limits(1):
                assert cyops.get_num_threads() == 1
            with threadpool_limits(1, user_api="blas"):
                assert cyops.get_num_threads() == 2
            assert cyops.get_num_threads() == 2
        with threadpool_limits(1):
            assert cyops.get_num_threads() == 1
        assert (cyops.get_num_threads(), host.openmp_limit()) == (2, 8)
    """
    run_python(code, OMP_NUM_THREADS="8")


@needs_shared_openmp
def test_a_limit_set_through_openmp_is_overruled_and_another_applies():
    code = """
        import ctypes, cyops
        from concurrent.futures import ThreadPoolExecutor
        set_limit = ctypes.CDLL(cyops._kernels.host.__file__).omp_set_num_threads
        set_limit(1)
        cyops.set_num_threads(3)
        assert ThreadPoolExecutor().submit(cyops.get_num_threads).result() == 3
        for limit, want in [(1, 3), (4, 3), (2, 2), (8, 3)]:
            set_limit(limit)
            assert cyops.get_num_threads() == want
    """
    run_python(code, OMP_NUM_THREADS="8")


@needs_openmp
@needs_linux
@pytest.mark.parametrize(("quota", "cpus"), [(50000, 1), (150000, 1), (200000, 2), (10**9, 64)])
def test_the_default_respects_a_container_quota(quota, cpus):
    code = f"""
        import builtins, io, numpy
        real_open = open
        def open_in_container(path, *arguments, **options):
            if path == "/sys/fs/cgroup/cpu.max":
                return io.BytesIO(b"{quota} 100000")
            if str(path).startswith("/sys/fs/cgroup"):
                raise FileNotFoundError(path)
            return real_open(path, *arguments, **options)
        builtins.open = open_in_container
        {PRINT_THREADS}
    """
    want = min(cpus, len(os.sched_getaffinity(0)))
    assert int(run_python(code, OMP_NUM_THREADS="64").stdout) == want


@pytest.mark.parametrize(
    ("setting", "spins"),
    [({}, 3000), ({"GOMP_SPINCOUNT": "77"}, 77), ({"OMP_WAIT_POLICY": "passive"}, 0)],
)
def test_idle_workers_spin_briefly_unless_told_otherwise(setting, spins):
    environment = {"GOMP_SPINCOUNT": None, "OMP_WAIT_POLICY": None} | setting
    shown = run_python("import cyops", OMP_DISPLAY_ENV="verbose", **environment).stderr
    if "GOMP_SPINCOUNT" not in shown:
        pytest.skip("built without GCC's OpenMP")
    assert f"GOMP_SPINCOUNT = '{spins}'" in shown


@pytest.mark.parametrize("setting", ["1", "1,4"])
def test_the_default_respects_omp_num_threads(setting):
    assert run_python(PRINT_THREADS, OMP_NUM_THREADS=setting).stdout == "1\n"


@needs_linux
def test_the_default_respects_affinity():
    pinned = f"import os; os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}]); "
    assert run_python(pinned + PRINT_THREADS, OMP_NUM_THREADS=None).stdout == "1\n"
    want = max(1, int(min(len(os.sched_getaffinity(0)), cpu_quota()))) if host.OPENMP else 1
    assert int(run_python(PRINT_THREADS, OMP_NUM_THREADS=None).stdout) == want


def v1_quota(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": str(quota), f"{folder}/cpu.cfs_period_us": "50000"}


HYBRID = "4:memory:/other\n3:cpu,cpuacct:/v1\n2:cpuset:/other\n0::/a/b"
POD = "system.slice/pod1.slice:cri-containerd:d24f"


@pytest.mark.parametrize(
    ("membership", "files", "cpus"),
    [
        (HYBRID, {}, np.inf),
        (HYBRID, {"cpu.max": "max 100000"}, np.inf),
        (HYBRID, {"cpu.max": "200000 100000"}, 2),
        (HYBRID, {"a/cpu.max": "150000 100000", "a/b/cpu.max": "400000 100000"}, 1.5),
        (HYBRID, {"other/cpu.max": "100000 100000", "v1/cpu.max": "100000 100000"}, np.inf),
        (HYBRID, v1_quota("cpu", -1), np.inf),
        (HYBRID, v1_quota("cpu", 150000), 3),  # a container, which sees only its own folder
        (HYBRID, v1_quota("cpu/v1", 100000), 2),
        (HYBRID, v1_quota("cpu,cpuacct/v1", 100000), 2),
        (HYBRID, v1_quota("cpu/other", 50000) | v1_quota("cpu/a", 50000), np.inf),
        (f"0::/{POD}", {f"{POD}/cpu.max": "200000 100000", "d24f/cpu.max": "1 1"}, 2),
        (f"1:cpu:/{POD}", v1_quota(f"cpu/{POD}", 100000), 2),
        ("0::/my jobs/a", {"my jobs/cpu.max": "300000 100000"}, 3),
        ("0::/../sibling", {"cpu.max": "100000 100000"}, np.inf),
        ("", {"cpu.max": "200000 100000"}, 2),
    ],
)
@needs_linux
def test_container_quotas(tmp_path, membership, files, cpus):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpu_quota(str(tmp_path), str(tmp_path / "membership")) == cpus


@pytest.mark.slow
@pytest.mark.skipif(
    "avx2" not in AVAILABLE_ISAS or not shutil.which("qemu-x86_64") or "LD_PRELOAD" in os.environ,
    reason="needs qemu-x86_64, and the AVX kernels without a sanitizer",
)
@pytest.mark.parametrize(("cpu", "widest"), [("Dhyana", "avx2"), ("Haswell,-xsave", "baseline")])
def test_a_cpu_is_judged_by_its_features_whoever_made_it(cpu, widest):
    code = "from cyops._kernels import host; print(host.instruction_sets()[-1])"
    python = ["qemu-x86_64", "-cpu", cpu, sys.executable, "-c"]
    if subprocess.run([*python, "import numpy"], capture_output=True).returncode < 0:
        pytest.skip("NumPy crashes on this CPU, as when OPENBLAS_CORETYPE names a wider one")
    command = [*python, code]
    folder = os.path.dirname(os.path.dirname(cyops.__file__))
    environment = {name: value for name, value in os.environ.items() if name != "CYOPS_ISA"}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.stdout.strip() == widest, result.stderr


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.kernels
def test_numpy_still_sees_subnormals(count):
    with threads(count):
        workload.run_all()
    assert np.float32(1e-30) * np.float32(1e-10) * np.float32(1e20) > 0


@pytest.mark.kernels
def test_the_callers_rounding_mode_is_neither_used_nor_changed():
    if sys.platform == "win32":
        libm, upward = ctypes.CDLL("ucrtbase"), 0x200
    else:
        libm = ctypes.CDLL(ctypes.util.find_library("m") or "libm.so.6")
        upward = 0x800 if platform.machine() == "x86_64" else 0x400000
    want = workload.run_all()
    assert libm.fesetround(upward) == 0
    try:
        workload.LAYER.load_state_dict(workload.LAYER.state_dict())
        got = workload.run_all()
        assert libm.fegetround() == upward
    finally:
        libm.fesetround(0)
    assert_same_bits(got, want)


@pytest.mark.kernels
def test_subnormal_results_are_flushed():
    layer = cyops.RNN(1, 1, bias=False, nonlinearity="identity")
    layer.load_state_dict({"weight_ih_l0": [[1e-40]], "weight_hh_l0": [[0.5]]})
    y, _, backward = layer.vjp(np.ones((200, 1)), None, [[[1]]])
    assert y[125, 0] == 2.0**-126
    assert not y[126:].any()
    assert not leaves(backward(None, [[[1]]]).state)[0].any()


def test_import_is_light_and_leaves_the_environment_alone():
    code = """
        import os, sys
        before = dict(os.environ)
        import cyops
        assert os.environ == before
        assert not {"torch", "onnx", "keras", "ml_dtypes"} & set(sys.modules)
        assert {name for name in dir(cyops) if name[0] != "_"} <= set(cyops.__all__)
    """
    run_python(code, GOMP_SPINCOUNT=None)


def test_cyops_isa_forces_an_instruction_set():
    code = "import cyops; cyops.show_config()"
    for isa in AVAILABLE_ISAS:
        assert f"instruction set: {isa} " in run_python(code, CYOPS_ISA=isa.upper()).stdout
    for isa in {"avx2", "avxvnni", "avx512", "avx512vnni", "sse9"} - set(AVAILABLE_ISAS):
        refusal = run_python(code, check=False, CYOPS_ISA=isa).stderr
        assert "ImportError: CYOPS_ISA must be one that this CPU has" in refusal


def test_show_config(capsys):
    cyops.show_config()
    shown = capsys.readouterr().out
    for fact in (cyops.__version__, ISA, f"threads: {cyops.get_num_threads()}"):
        assert fact in shown
    assert ("one thread only" in shown) != host.OPENMP
