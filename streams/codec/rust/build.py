"""Compiles the core with cargo. As a script, it puts it beside the Python code that uses it.

It runs before annostream and its dependencies are installed, so it imports none of them.
"""

import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

CRATE = Path(__file__).resolve().parent
IN_PLACE = CRATE.parent / "_core.abi3.so"
_SHARED = runpy.run_path(str(CRATE.parent / "fingerprint.py"))
# A registry that does not answer must not hold up an install that can do without it.
_IMPATIENT = {"CARGO_NET_RETRY": "1", "CARGO_HTTP_TIMEOUT": "15"}


def build(library: Path = IN_PLACE) -> bool:
    """Whether it was built. With ANNOSTREAM_CORE=required, a failure ends the program."""
    wish = _SHARED["wish"]()
    if wish == "off":
        return False
    if (cause := _compile(library)) is None:
        return True
    if wish == "required":
        sys.exit(f"ANNOSTREAM_CORE is set to required, and the core was not built: {cause}.")
    print(f"annostream will run without its optional compiled core: {cause}.", file=sys.stderr)
    return False


def _compile(library: Path) -> str | None:
    """Why it could not, if so."""
    if sys.implementation.name != "cpython" or sysconfig.get_config_var("Py_GIL_DISABLED"):
        return "this Python does not have CPython's stable ABI"
    if (cargo := shutil.which("cargo")) is None:
        return "cargo is not installed"
    print("Compiling annostream's core, which takes a minute the first time", file=sys.stderr)
    with tempfile.TemporaryDirectory() as scratch:
        target = Path(os.environ.get("CARGO_TARGET_DIR") or scratch).resolve()
        own = {
            "CARGO_TARGET_DIR": str(target),
            "SOURCE_DIGEST": _SHARED["source_digest"](),
            # The stable ABI is the same for every interpreter, so none need be asked or linked.
            "PYO3_NO_PYTHON": "1",
            "PYO3_BUILD_EXTENSION_MODULE": "1",
        }
        command = [cargo, "build", "--release", "--quiet"]
        partial = library.with_name(f"{library.name}.{os.getpid()}")
        try:
            subprocess.run(command, cwd=CRATE, env=_IMPATIENT | os.environ | own, check=True)
            # A running worker has the old file mapped, and would crash if that were overwritten.
            shutil.copy(target / "release" / "libannostream_core.so", partial)
            partial.replace(library)
        except subprocess.CalledProcessError:
            return "cargo failed, as it says above"
        except OSError as error:
            return str(error)
    return None


if __name__ == "__main__":
    build()
