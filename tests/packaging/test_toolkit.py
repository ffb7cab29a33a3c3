"""Which compiler and which architectures a build chooses, on machines with a stand-in driver."""

import re
import zipfile

import pytest

from commands import ROOT, hidden_nvccs, nvcc_of, run, run_lines, write_script

ALL = "sm_80 sm_90 sm_100 sm_120 compute_80 compute_90"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One build folder serves all, which saves trying the C compiler again."""
    return tmp_path_factory.mktemp("configured")


@pytest.fixture
def configure(folder, machine, tmp_path):
    """Runs CMake on such a machine, which is offline. Returns its messages on one line."""

    def configure(driver, *options, fails=False, **variables):
        offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "", "XDG_DATA_HOME": tmp_path}
        variables = offline | machine(driver) | {"CUDACXX": "", "CUDA_HOME": ""} | variables
        command = ["cmake", "-S", ROOT, "-B", folder, "-DEPIFUSE_TESTS=OFF"]
        command += ["-UEPIFUSE_CUDA*", "-UEPIFUSE_NVCC", f"-DCMAKE_IGNORE_PATH={hidden_nvccs()}"]
        return " ".join(run(*command, *options, fails=fails, **variables).split())

    return configure


def release(nvcc, version, path, forgets="nothing"):
    """A compiler that works, but gives another version and may know fewer GPUs."""
    path.parent.mkdir(exist_ok=True)
    return write_script(
        path,
        f'case $1 in --version) echo "release {version}, V{version}.1";;\n'
        f'--list-gpu-code) "{nvcc}" $1 | grep -v {forgets};; *) exec "{nvcc}" "$@";; esac',
    )


# ---- Architectures


@pytest.mark.parametrize(
    ("driver", "asked", "expected"),
    [
        (None, "", ALL),
        ("13000", "", ALL),
        ("13000 90 90", "", "sm_90 compute_90"),
        ("13000 75 86 89", "", "sm_80"),
        ("13000 87", "", "sm_87"),
        ("13000 120 80", "", "sm_80 sm_120 compute_90"),
        ("13000 990", "", "compute_90"),
        ("13000 90", "all", ALL),
        ("13000 90", "8.0,sm_100", "sm_80 sm_100 compute_90"),
    ],
)
def test_architectures(configure, build, folder, driver, asked, expected):
    variables = {"EPIFUSE_CUDA_ARCHITECTURES": asked, "CUDA_VISIBLE_DEVICES": ""}
    report = configure(driver, CUDACXX=nvcc_of(build), **variables)
    assert f"backend for {expected} with" in report
    has_hopper = "sm_90" in expected
    assert ("-DEF_WITH_HOPPER" in (folder / "compile_commands.json").read_text()) == has_hopper
    assert (".incbin" in (folder / "kernels/gemm_sm90_bias.c").read_text()) == has_hopper


def test_architectures_that_the_compiler_lacks(configure, build, tmp_path):
    nvcc = release(nvcc_of(build), "12.5", tmp_path / "nvcc", forgets="sm_1..")
    assert "for sm_80 sm_90 compute_80 compute_90 with" in configure(None, CUDACXX=nvcc)
    refusal = configure(None, "-DEPIFUSE_CUDA_ARCHITECTURES=120", fails=True, CUDACXX=nvcc)
    assert "names 120" in refusal


def test_each_architecture_compiles(configure, build, folder):
    configure(None, "-DEPIFUSE_WERROR=ON", "-G", "Unix Makefiles", CUDACXX=nvcc_of(build))
    run(
        "make",
        "-f",
        "CMakeFiles/epifuse_cuda.dir/build.make",
        "kernels/elementwise_copy.fatbin",
        cwd=folder,
    )
    compiled = set(
        re.findall(r"for '(sm_\d+)'", (folder / "kernels/elementwise_copy.txt").read_text())
    )
    assert compiled == {"sm_80", "sm_90", "sm_100", "sm_120"}


# ---- Compilers


def test_a_bad_toolkit_is_explained(configure, tmp_path):
    version = 'case $1 in --version) echo "release 12.8, V12.8.93"; exit;; esac\n'
    complaint = "echo '#$ gcc -E'; echo 'host.h:1:2: error: unsupported GNU version'; exit 1"
    toolkits = {
        "did not run": "exit 127",
        "is release 12.4, and 12.5 is needed": 'echo "release 12.4, V12.4.131"',
        "did not work: unsupported GNU version": version + complaint,
        "came without the driver's headers": version,
    }
    for reason, script in toolkits.items():
        nvcc = write_script(tmp_path / "nvcc", script)
        named = [f"-DEPIFUSE_NVCC={nvcc}", "-DCMAKE_FIND_USE_CMAKE_SYSTEM_PATH=OFF"]
        expected = f"{nvcc} {reason}"
        assert f"CPU only, as {expected}" in configure(None, *named)
        assert expected in configure(None, *named, "-DEPIFUSE_CUDA=REQUIRED", fails=True)
        assert expected in configure("13000 90", *named, fails=True)


@pytest.mark.parametrize(
    ("driver", "mode", "reason"),
    [
        (None, "ON", "no nvcc was found"),
        ("13000 75", "ON", "no nvcc was found"),
        ("13000 90", "OFF", "EPIFUSE_CUDA was OFF"),
    ],
)
def test_nothing_is_fetched_in_vain(configure, tmp_path, driver, mode, reason):
    assert f"CPU only, as {reason}" in configure(driver, EPIFUSE_CUDA=mode)
    assert not (tmp_path / "epifuse").exists()


def test_a_failed_fetch_is_explained(configure):
    refusal = configure("13000 90", fails=True)
    assert "nvcc could not be installed from PyPI" in refusal
    assert "EPIFUSE_CUDA=OFF" in refusal
    # A driver with no GPU is no reason to stop.
    assert re.search("CPU only, as .* could not be installed from PyPI", configure("13000"))


def test_a_compiler_that_is_too_new_is_passed_over(configure, build, folder, tmp_path):
    newer = release(nvcc_of(build), "13.1", tmp_path / "bin/nvcc")
    too_new = f"{newer} is release 13.1, too new for a driver of CUDA 12.4"
    refusal = configure("12040 90", fails=True, CUDA_HOME=tmp_path)
    assert too_new in refusal
    assert "PyPI has no nvcc that a driver of CUDA 12.4 can run" in refusal
    assert "conda install" in refusal

    older = release(nvcc_of(build), "12.8", tmp_path / "older/nvcc")
    path = run("printenv", "PATH").strip() + f":{older.parent}"
    assert too_new in configure("12040 90", CUDA_HOME=tmp_path, PATH=path)
    assert nvcc_of(folder) == older
    configure("13000 90", CUDA_HOME=tmp_path)
    assert nvcc_of(folder) == newer


@pytest.fixture
def index(with_nvcc, build, tmp_path, request):
    """pip's settings for a small cuda-toolkit that wraps our compiler; with --full, for PyPI's."""
    if request.config.getoption("full"):
        return {}
    headers = re.search(
        r'INCLUDES="-I([^"]+)"', run(nvcc_of(build), "-v", "-E", "-x", "cu", "/dev/null")
    )
    # Its headers lie beside its cuBLASLt, as in NVIDIA's.
    script = f"""#!/bin/sh
        home=$(dirname "$0")/..
        [ -e "$home/include" ] || {{ mkdir "$home/include"; ln -s {headers[1]}/* "$home/include"; }}
        [ "$1" != -v ] || echo "#\\$ INCLUDES=\\"-I$home/include\\""
        exec {with_nvcc["CUDACXX"]} "$@"
    """
    about = "cuda_toolkit-13.0.99.dist-info"
    with zipfile.ZipFile(tmp_path / "cuda_toolkit-13.0.99-py3-none-any.whl", "w") as wheel:
        wheel.write(write_script(tmp_path / "nvcc", script), "nvidia/cu13/bin/nvcc")
        wheel.writestr("nvidia/cu13/lib/libcublasLt.so.13", "")
        wheel.writestr(
            f"{about}/METADATA", "Metadata-Version: 2.1\nName: cuda-toolkit\nVersion: 13.0.99"
        )
        wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{about}/RECORD", "")
    return {"PIP_FIND_LINKS": tmp_path}


@pytest.mark.parametrize(
    ("driver", "line"),
    [("13000 90", "pip install ."), (None, "EPIFUSE_CUDA=FETCH pip install .")],
    ids=["with a driver", "when asked"],
)
def test_pip_fetches_a_compiler(driver, line, machine, index, python, checkout, tmp_path):
    variables = machine(driver) | index | {"XDG_DATA_HOME": tmp_path / "data"}
    variables |= {"CUDACXX": "", "CUDA_HOME": "", "EPIFUSE_CUDA_ARCHITECTURES": "90"}
    run_lines(line, cwd=checkout, CMAKE_ARGS=f"-DCMAKE_IGNORE_PATH={hidden_nvccs()}", **variables)
    assert nvcc_of(checkout / "build").is_relative_to(tmp_path / "data/epifuse")
    assert "built without CUDA" not in run(python, "-m", "epifuse", cwd=tmp_path)

    # The package looks for cuBLASLt where PyTorch would put it, and then in that toolkit.
    (extension,) = (tmp_path / "environment").glob("lib/*/site-packages/epifuse/*.so")
    (cublaslt,) = (tmp_path / "data").rglob("libcublasLt.so.13")
    first, *_, last = re.search(r"PATH +(.*)", run("objdump", "-p", extension))[1].split(":")
    assert first.startswith("$ORIGIN/")
    assert cublaslt.parent.samefile(last)
