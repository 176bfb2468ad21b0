"""The compiled core is built if it can be, and is used only with the source that it came from."""

import os
import sys
import zipfile

import pytest

from tests.annostream.dev import wheel
from tests.support.tools import ROOT, find_tool, run

WHICH = "from annostream.streams.codec import core; print(core.why_absent or core.compiled)"


def test_a_wheel_uses_its_core_unless_that_is_off_stale_or_damaged(compiled, tmp_path):
    find_tool("cargo")
    target = os.environ.get("CARGO_TARGET_DIR", str(ROOT / ".venv" / "cargo"))
    built = wheel.build(tmp_path, {"ANNOSTREAM_CORE": "required", "CARGO_TARGET_DIR": target})
    assert "-cp311-abi3-linux_" in built.name
    with zipfile.ZipFile(built) as archive:
        archive.extractall(tmp_path)
    codec = tmp_path / "annostream" / "streams" / "codec"

    def printed(*arguments, wish=""):
        return run(sys.executable, *arguments, cwd=tmp_path, env={"ANNOSTREAM_CORE": wish}).stdout

    assert str(codec) in printed("-c", WHICH)
    assert printed("-m", "annostream", "--version").endswith(" (compiled core)\n")
    for wish in ("off", "0", " False"):
        assert "switches the compiled core off" in printed("-c", WHICH, wish=wish)
    with (codec / "rust" / "src" / "wire.rs").open("a") as source:
        source.write("\n")
    assert "built from other source" in printed("-c", WHICH)
    (codec / "_core.abi3.so").write_text("not a library")
    assert "cannot be loaded" in printed("-c", WHICH)


def test_a_compiler_that_fails_gives_a_plain_wheel_unless_the_core_is_required(tmp_path):
    (cargo := tmp_path / "cargo").write_text("#!/bin/sh\nexit 101\n")
    cargo.chmod(0o755)
    failing = {"PATH": str(tmp_path), "ANNOSTREAM_CORE": ""}
    assert wheel.build(tmp_path, failing).name.endswith("-py3-none-any.whl")
    with pytest.raises(AssertionError, match="the core was not built: cargo failed"):
        wheel.build(tmp_path, failing | {"ANNOSTREAM_CORE": "required"})
