"""The installed wheel; and `demo`, `dev up` and `dev down`, which start servers of their own."""

import os
import re
import shlex
import signal
import zipfile
from importlib.metadata import version
from pathlib import Path

import psutil
import pytest

import annostream
from annostream.dev import SAMPLE_DOCUMENT
from tests.annostream.dev import wheel
from tests.manual.support import examples
from tests.support import commands, tools
from tests.support.tools import ROOT
from tests.support.waiting import eventually

CURRENT_IDS = "4993786C 42E43BAC 4375D2AD 7B2FAF43 48B702FE D01FC42C 1FC94612 CC2AA8C3"


def running_in(folder):
    """The processes whose working folder or command line lies there."""
    return [
        process.info
        for process in psutil.process_iter(["cwd", "cmdline"])
        if str(folder) in f"{process.info['cwd']} {process.info['cmdline']}"
    ]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return wheel.build(tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="module")
def installed(built):
    """Options that run the wheel's command, outside the checkout and without the compiled core."""
    command = wheel.install(built, built.parent / "environment")
    return {"command": [command], "cwd": built.parent, "afresh": True}


@pytest.mark.parametrize("source", ["checkout", "sdist"])
def test_the_wheel_holds_every_file_under_one_import_name(built, tmp_path, source):
    with zipfile.ZipFile(built if source == "checkout" else wheel.by_sdist(tmp_path)) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert held == {
        str(Path(folder, name).relative_to(ROOT))
        for folder, _, names in os.walk(ROOT / "annostream", followlinks=True)
        for name in names
        if not re.search(r"__pycache__|/rust/target|/_core\.|/Cargo\.lock", f"{folder}/{name}")
    }
    assert held >= {"annostream/py.typed", "annostream/streams/errors.py"}


def test_a_users_own_modules_may_have_the_names_of_our_folders(installed, tmp_path):
    for name in ("consumers", "producers", "streams"):
        (tmp_path / f"{name}.py").write_text("OWN = True")
    program = "from annostream import *; import annostream.cli, streams; print(streams.OWN)"
    python = installed["command"][0].with_name("python")
    assert tools.run(python, "-c", program, cwd=tmp_path).stdout == "True\n"


def test_the_wheel_tells_its_version_and_completes_in_bash(installed):
    [command] = installed["command"]
    [set_up] = examples("getting-started.md", "bash")
    script = f"""{set_up}
        annostream --version
        read -r _ _ _ _ completer _ < <(complete -p annostream)
        COMP_WORDS=(annostream run w) COMP_CWORD=2
        $completer annostream
        echo "${{COMPREPLY[@]}}"
    """
    path = {"PATH": f"{command.parent}:{os.environ['PATH']}"}
    printed = tools.run("bash", "-ec", script, cwd=installed["cwd"], env=path).stdout
    assert printed.splitlines() == [f"annostream {version('annostream')} (plain Python)", "writer"]


@pytest.mark.parametrize(
    ("arguments", "extra"),
    [(["check"], "parquet"), (["ingest", "--data-type", "warc", "--dry-run"], "warc")],
)
async def test_what_needs_an_extra_names_it(installed, tmp_path, arguments, extra):
    file = tmp_path / f"some.{extra}"
    file.write_text("content")
    ended = await commands.run(*arguments, file, **installed)
    assert ended.status == 2
    assert f"annostream[{extra}]" in ended.stderr


async def test_the_demo_stores_datawaves_baseline_under_its_current_ids(
    installed, shared_data, tmp_path
):
    baseline = shared_data / "datawave" / "annotation_baseline.ndjson"

    ended = await commands.run(
        "demo",
        "--store",
        "accumulo",
        baseline,
        "--json",
        env={"TMPDIR": str(tmp_path)},
        **installed,
    )

    assert ended.status == 0, ended.stderr
    steps = {line["step"]: line for line in ended.lines[:-1]}
    assert [row["annotationId"] for row in steps["read back"]["shown"]] == CURRENT_IDS.split()
    assert sorted(steps["invalidations"]["documents"]) == [f"{n:012}" for n in range(1, 9)]
    assert (steps["second sending"]["stored"], steps["second sending"]["duplicates"]) == (0, 8)
    links = steps["links"]
    held = {(row["documentId"], row["visibility"]): row["regions"] for row in links["shown"]}
    assert held.pop(("east-logbook", "PRIVATE")) == ["east"]
    assert list(held.values()) == [["north", "east", "west"]] * 9
    assert (links["sent"], links["withheld"], links["echoed"]) == (18, 2, 0)
    assert steps["rebuild"] == {"step": "rebuild", "missing": 9, "stored": 9, "identical": True}
    retraction = steps["retraction"]
    assert retraction["before"] == {"north": 3, "east": 3, "west": 3}
    assert (retraction["dropped"], retraction["after"]) == (3, {"north": 0, "east": 0, "west": 0})
    caught_up = [steps["catch-up"][key] for key in ("before", "had_gap", "after", "has_gap")]
    assert caught_up == [0, True, 200, False]
    assert "event=" not in ended.stderr
    write, later = steps["cache write"], steps["cache invalidation"]
    assert (write["before"], write["read"], write["stored"]) == ([], ["transcript"], 0)
    assert (later["cached"], later["read"]) == (["transcript"], ["language", "transcript"])
    assert (running_in(tmp_path), list(tmp_path.iterdir())) == ([], [])


async def test_an_install_from_a_git_url_runs_the_demo_on_its_own_sample(tmp_path):
    command = wheel.install(wheel.repository(tmp_path / "git"), tmp_path / "environment")
    ended = await commands.run(
        "demo", env={"TMPDIR": str(tmp_path)}, command=[command], cwd=tmp_path, afresh=True
    )
    assert ended.status == 0, ended.stderr
    [shown] = examples("../README.md", "text")
    assert set(shown.splitlines()) <= set(ended.stdout.splitlines())


async def test_ctrl_c_in_the_demo_leaves_nothing_running(installed, tmp_path):
    demo = await commands.Running.start("demo", env={"TMPDIR": str(tmp_path)}, **installed)
    await eventually(lambda: b"stored 6" in demo.stdout or demo.process.returncode is not None)
    assert running_in(tmp_path)

    ended = await demo.end(signal.SIGINT)

    assert ended.status == 130
    assert (running_in(tmp_path), list(tmp_path.iterdir())) == ([], [])


async def test_dev_up_prints_commands_that_cross_regions_and_data_survives_a_restart(tmp_path):
    async def run(*arguments):
        ended = await commands.run(*arguments, cwd=tmp_path)
        assert ended.status == 0, ended.stderr
        return ended

    async def three_in(name):
        async with annostream.connect(tmp_path / ".annostream" / f"{name}.toml") as region:
            return len(await region.get(SAMPLE_DOCUMENT)) == 3

    try:
        told = (await run("dev", "up", "--regions", "a,b")).stderr.splitlines()
        publish, _, get = [
            shlex.split(line)[1:] for line in told if line.startswith("  annostream")
        ]
        await run(*publish)
        await eventually(lambda: three_in("b"))
        await run("dev", "down")
        assert running_in(tmp_path) == []

        summary = (await run("dev", "up", "--no-workers", "--json")).summary
        assert summary.keys() >= {"amqp_url", "redis_url", "zookeepers", "cache_url", "cache_token"}
        a, b = (annostream.load_settings(summary["regions"][name]["config"]) for name in "ab")
        assert a.broker.url != b.broker.url
        assert a.store.path != b.store.path
        assert a.redis.prefix != b.redis.prefix
        assert get[1].endswith("b.toml")
        assert (await run(*get, "--json")).summary == {"annotations": 3}
    finally:
        await run("dev", "down")
