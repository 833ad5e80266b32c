"""The kernels for other machines: ARM under an emulator, and the wheel without a compiler."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from prefetch_rag.model.backends.compiled.build import usable_instruction_sets
from prefetch_rag.model.backends.compiled.instruction_sets import FLAGS, INSTRUCTION_SETS, SOURCES
from tests.model.backends.test_kernels import bf16_model, error, needs_kernels
from tests.tiny import tiny_tokenizer

ROOT = Path(__file__).parents[3]
ARM_COMPILERS = {
    "clang": ["clang", "--target=aarch64-linux-gnu", "-fuse-ld=lld"],
    "gcc": ["aarch64-linux-gnu-gcc"],
}

pytestmark = [needs_kernels, pytest.mark.slow]


def results(folder, compiler, instruction_set, *emulator):
    options = [*FLAGS, *instruction_set.flags, "-Wall", "-Werror", "-static", f"-I{SOURCES}"]
    driver = folder / "driver"
    subprocess.run(
        [*compiler, *options, ROOT / "tests/model/backends/arm_driver.c", "-o", driver, "-lm"],
        check=True,
    )
    lines = subprocess.check_output([*emulator, driver], text=True).splitlines()
    return [torch.tensor(list(map(float, line.split()))) for line in lines]


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    """This machine's build is the reference: the other tests compare that with transformers."""
    return results(tmp_path_factory.mktemp("native"), ["cc"], usable_instruction_sets()[-1])


@pytest.mark.skipif(not shutil.which("qemu-aarch64"), reason="`make arm` installs the emulator")
@pytest.mark.parametrize("compiler", ARM_COMPILERS.values(), ids=ARM_COMPILERS)
@pytest.mark.parametrize("name", ["neon", "neon-dotprod"])
def test_an_arm_build_computes_what_this_machines_does(native, tmp_path, compiler, name):
    if not shutil.which(compiler[0]):
        pytest.skip("`make arm` installs the compiler")
    (chosen,) = (each for each in INSTRUCTION_SETS if each.name == name)
    emulated = results(tmp_path, compiler, chosen, "qemu-aarch64")
    assert len(emulated) == len(native) == 26
    errors = list(map(error, emulated, native))
    assert max(errors) < 0.03
    del errors[2:16:4]  # each CPU rounds rough rows in its own way
    assert max(errors) < 0.003


def test_the_wheel_runs_its_kernels_without_a_compiler(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    assert not wheel.stem.endswith("any")
    zipfile.ZipFile(wheel).extractall(site := tmp_path / "site")
    bf16_model().save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    doctor = [sys.executable, "-m", "prefetch_rag", "doctor", "--model", tmp_path / "model"]
    env = os.environ | {"CC": "no-such-cc"}
    said = subprocess.check_output(doctor, cwd=site, env=env, text=True)
    assert "no-such-cc" not in said
    assert "compiled kernels (" in said
