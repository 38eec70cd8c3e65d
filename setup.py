"""Compiles the one kernel source once for each instruction set and element type."""

import os
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError, PlatformError

KERNELS = Path("cyops/_kernels")
GENERATED = Path("build/generated")
HEADERS = [str(path) for path in KERNELS.rglob("*.h")]

# host.h checks the CPU for these same features before a variant is imported.
AVX512 = ["-mavx2", "-mfma", "-mavx512f", "-mavx512dq", "-mavx512bw"]
INSTRUCTION_SETS: dict[str, list[str]] = {
    "baseline": [],
    "avx2": ["-mavx2", "-mfma"],
    "avxvnni": ["-mavx2", "-mfma", "-mavxvnni"],
    "avx512": AVX512,
    "avx512vnni": [*AVX512, "-mavx512vnni"],
    "dotprod": ["-march=armv8.2-a+dotprod"],
}
# These change only integer products, which float64 lacks.
INTEGER_VARIANTS = ("avxvnni", "avx512vnni", "dotprod")

# The compiler is asked, not the machine: it may cross-compile, or target two CPUs as on macOS.
AVX_PROBE = """
#if !defined(__x86_64__) || defined(VECTOR_BYTES)
#error "AVX does not apply: building the baseline kernels only"
#endif
int main(void) {}
"""
AVXVNNI_PROBE = AVX_PROBE + 'void f(void) { __asm__("%{vex%} vpdpwssd %%ymm0, %%ymm0, %%ymm0" :); }'
DOTPROD_PROBE = """
#if !defined(__aarch64__) || !defined(__linux__) || defined(VECTOR_BYTES)
#error "Arm's dot products do not apply: building without their kernels"
#endif
int main(void) {}
"""
OPENMP_PROBE = "#include <omp.h>\nint main(void) { omp_pause_resource_all(omp_pause_soft); }\n"

COMPILE_FLAGS = [
    "-O3",  # repeated here because a user's CFLAGS replaces Python's
    "-g0",
    "-fno-wrapv",
    "-ffp-contract=off",  # every FMA is written out, so that the order of rounding is fixed
    "-Wno-psabi",  # vectors never cross the boundary of a module
    "-Wno-unused-function",
    "-DCYTHON_INLINE=inline __attribute__((always_inline))",  # keeps tiles in registers
]

IS_WINDOWS = sys.platform == "win32"
LINK_FLAGS = ["-static", "-pthread"] if IS_WINDOWS else []  # so that no DLL of GCC's is needed
if IS_WINDOWS:
    # Python's header defines MS_WIN64 only for MSVC, and GCC does not align the stack for AVX here.
    COMPILE_FLAGS += ["-DMS_WIN64", "-Wa,-muse-unaligned-vector-move"]
NEEDS_GCC = (
    "On Windows, cyops needs a 64-bit x86 Python and MinGW-w64's GCC; MSVC cannot build it. "
    "Install MSYS2 (https://www.msys2.org), run `pacman -S mingw-w64-ucrt-x86_64-gcc` in it, and "
    "add C:\\msys64\\ucrt64\\bin to the end of PATH."
)

DIRECTIVES = {
    "language_level": 3,
    "boundscheck": False,
    "wraparound": False,
    "initializedcheck": False,
    "cdivision": True,
    "auto_pickle": False,
}


def translate(name: str) -> Path:
    """Turns one .pyx file into C and returns the C file."""
    source = Extension(f"cyops._kernels.{name}", [str(KERNELS / f"{name}.pyx")])
    (result,) = cythonize([source], build_dir=str(GENERATED), compiler_directives=DIRECTIVES)
    return Path(result.sources[0])


def extension(name: str, code: Path, flags: list[str]) -> Extension:
    """The C file `code` as module `name`, through a stub so that object files do not collide."""
    stub = code.with_name(f"module_{name}.c")
    if not stub.exists():
        stub.write_text(f'#define PyInit_{code.stem} PyInit_{name}\n#include "{code.name}"\n')
    return Extension(
        f"cyops._kernels.{name}",
        [str(stub)],
        include_dirs=[str(KERNELS)],
        depends=[str(code), *HEADERS],
        libraries=["m"],
        extra_compile_args=COMPILE_FLAGS + flags,
        extra_link_args=[*LINK_FLAGS],
    )


class BuildKernels(build_ext):
    """Builds the variants that suit the compiler's target, with OpenMP if it has that."""

    def run(self) -> None:
        if IS_WINDOWS:
            has_gcc = "CC" in os.environ or shutil.which("gcc")
            if not has_gcc or sysconfig.get_platform() != "win-amd64":
                raise PlatformError(NEEDS_GCC)
            self.compiler = "mingw32"
        super().run()

    def can_build(self, program: str, flags: list[str]) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            probe = Path(folder, "probe.c")
            probe.write_text(program)
            try:
                objects = self.compiler.compile([str(probe)], folder, extra_postargs=flags)
                self.compiler.link_executable(objects, "a", folder, extra_postargs=flags)
            except (CompileError, LinkError):
                return False
        return True

    def build_extensions(self) -> None:
        if self.can_build(AVX_PROBE, []):
            self.compiler.define_macro("AVX_VARIANTS")
        else:
            self.extensions = [module for module in self.extensions if ".avx" not in module.name]
        if self.can_build(AVXVNNI_PROBE, ["-mavxvnni"]):  # from GCC 11 and Clang 12
            self.compiler.define_macro("AVXVNNI_VARIANT")
        else:
            self.extensions = [module for module in self.extensions if "avxvnni" not in module.name]
        if self.can_build(DOTPROD_PROBE, []):
            self.compiler.define_macro("DOTPROD_VARIANT")
        else:
            self.extensions = [module for module in self.extensions if "dotprod" not in module.name]
        if self.can_build(OPENMP_PROBE, ["-fopenmp"]):
            for module in self.extensions:
                module.extra_compile_args.append("-fopenmp")
                module.extra_link_args.append("-fopenmp")
        else:
            self.warn("the compiler lacks OpenMP 5: cyops will run on one thread")
        self.parallel = self.parallel or True
        super().build_extensions()


kernels = translate("kernels")
setup(
    cmdclass={"build_ext": BuildKernels},
    ext_modules=[extension(name, translate(name), []) for name in ("host", "beam_search")]
    + [
        extension(f"{isa}_float{bits}", kernels, [*flags, f"-DREAL_BITS={bits}"])
        for isa, flags in INSTRUCTION_SETS.items()
        for bits in (32, 64)
        if bits == 32 or isa not in INTEGER_VARIANTS
    ],
)
