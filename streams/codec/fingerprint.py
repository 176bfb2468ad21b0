"""What the compiled core's build and its loading share: its source's name, and the user's wish.

`rust/build.py` runs this file by itself, so it imports nothing of annostream.
"""

import os
from hashlib import sha256
from pathlib import Path


def wish() -> str:
    """ANNOSTREAM_CORE, with every usual way to say no as `off`."""
    given = os.environ.get("ANNOSTREAM_CORE", "").strip().lower()
    return "off" if given in ("0", "false", "no") else given


def source_digest() -> str:
    """So that a core that was built from other source is known."""
    crate = Path(__file__).with_name("rust")
    files = [crate / "Cargo.toml", *sorted((crate / "src").glob("*.rs"))]
    return sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()
