"""The client against a real Accumulo: logins, administration, splits and lost replies."""

import asyncio
import time
import uuid
from contextlib import aclosing
from functools import partial

import pytest

from annostream.streams.accumulo import Client, Permission
from annostream.streams.accumulo.connection import Connection
from annostream.streams.accumulo.registry import ZooKeeper
from annostream.streams.accumulo.rpc import Lost, RefusalKind, Refused
from annostream.streams.cells import Cell, ConditionalMutation, Mutation, Range, Verdict
from annostream.streams.errors import Misconfigured, MissingTable, Unavailable
from annostream.streams.patterns import Clause, Pattern
from annostream.streams.stores.accumulo import QUICK_CONDITIONS, AccumuloStore
from tests.support.accumulos import files_of
from tests.support.region import login_of


@pytest.fixture
def connect(any_accumulo):
    return lambda **changes: Client(**login_of(any_accumulo) | changes)


@pytest.fixture
async def client(connect):
    async with connect() as client:
        yield client


@pytest.fixture
async def admin(connect):
    """Another client, so that what it does comes as a surprise to the first."""
    async with connect() as admin:
        yield admin


@pytest.fixture
async def table(admin, discard):
    discard(name := f"t_{uuid.uuid4().hex}")
    await admin.tables.create(name, properties={"table.scan.max.memory": "16k"})
    return name


@pytest.fixture
def calls(monkeypatch):
    """The names of the methods called. `after[name]` runs once, between a reply and its use."""
    real = Connection.call

    class Calls(list):
        def __init__(self):
            self.after = {}

    calls = Calls()

    async def call(connection, method, arguments):
        name = method.name.partition(":")[2]
        calls.append(name)
        result = await real(connection, method, arguments)
        if step := calls.after.pop(name, None):
            await step(connection)
        return result

    monkeypatch.setattr(Connection, "call", call)
    return calls


async def lose_reply(connection):
    connection.abort()
    raise Lost("the reply was lost")


def row(number):
    return b"%05d" % number


def cells(numbers, value=b"v" * 100):
    return [Cell(row(number), b"f", b"q", b"", 1, value) for number in numbers]


def plain(some):
    return [Mutation(cell.row, [cell]) for cell in some]


def if_absent(some):
    return [ConditionalMutation(cell.row, [cell], [cell]) for cell in some]


async def everything(client, table):
    return [cell async for batch in client.scan(table, Range(), ()) for cell in batch]


async def test_a_wrong_password_is_named_and_never_shown(connect, table):
    async with connect(password="hunter2") as client:
        for call in (
            client.users.authorizations,
            lambda: client.write(table, plain(cells([1]))),
            lambda: client.tables.delete(table),
        ):
            with pytest.raises(Misconfigured, match="login of user root was refused") as raised:
                await call()
            assert "hunter2" not in str(raised.value)


async def test_a_wrong_instance_is_told_the_right_ones(connect):
    async with connect(instance="prod") as client:
        with pytest.raises(Misconfigured, match=r"'prod' \(it has: dev\)"):
            await client.tables.id("t")


async def test_a_missing_permission_names_the_user_and_the_table(connect, admin, table):
    user = f"user_{uuid.uuid4().hex}"
    assert await admin.users.create(user, "pw")
    assert not await admin.users.create(user, "other")
    async with connect(user=user, password="pw") as client:

        async def refused(call):
            with pytest.raises(Misconfigured, match=f"{table}. User {user} lacks the permission"):
                await call

        await refused(client.write(table, plain(cells([1]))))
        await admin.users.grant(user, table, Permission.WRITE)
        assert await client.users.may(table, Permission.WRITE)
        await client.write(table, plain(cells([1])))
        assert not await client.tables.create(table)
        await refused(everything(client, table))
        await refused(client.lookup(table, [Range.of_row(b"a"), Range.of_row(b"b")], ()))
        await refused(client.write_if_absent(table, if_absent(cells([2])), ()))
        await refused(client.tables.delete(table))
        await admin.users.revoke(user, table, Permission.WRITE)
        assert not await client.users.may(table, Permission.WRITE)
        await admin.users.delete(user)
        with pytest.raises(Misconfigured, match="login"):
            await client.users.authorizations()


async def test_a_table_has_the_properties_it_was_given_and_its_data_after_a_flush(
    client, any_accumulo
):
    table = f"t_{uuid.uuid4().hex}"
    await AccumuloStore(client).create_table(table, splits=[row(5)], bloom_filter=True)
    assert (await client.tables.properties(table)).items() >= QUICK_CONDITIONS.items()
    await client.tables.set_property(table, "table.custom.owner", "us")
    async with asyncio.timeout(60):
        while (await client.tables.properties(table)).get("table.custom.owner") != "us":
            pass
    await client.write(table, plain(cells(range(10))))
    await client.tables.flush(table)
    assert len(files_of(any_accumulo, await client.tables.id(table))) == 2
    verdicts = await client.write_if_absent(table, if_absent(cells([9, 10])), ())
    assert verdicts == [Verdict.REJECTED, Verdict.ACCEPTED]


async def test_of_clients_that_create_one_table_at_once_one_succeeds(client, admin):
    table = f"n_{uuid.uuid4().hex}.t"
    created = await asyncio.gather(client.tables.create(table), admin.tables.create(table))
    assert sorted(created) == [False, True]


async def test_a_small_call_takes_one_round_trip_once_warm(client, admin, table, calls):
    await admin.tables.add_splits(table, [row(1)])
    await client.write_if_absent(table, if_absent(cells([1, 2])), ())
    calls.clear()
    spans = [Range.of_row(row(1)), Range.of_row(row(2))]
    assert await client.lookup(table, spans, ()) == cells([1, 2])
    assert await client.lookup(table, spans[:1], ()) == cells([1])
    assert await client.write_if_absent(table, if_absent(cells([3])), ()) == [Verdict.ACCEPTED]
    assert calls == ["startMultiScan", "startScan", "conditionalUpdate"]


async def test_what_is_derived_from_zookeeper_is_cached_unless_a_node_is_missing(any_accumulo):
    reads = []

    async def read(path):
        reads.append(path)
        return await zookeeper.node(path)

    zookeeper = ZooKeeper(login_of(any_accumulo)["zookeepers"], 30)
    try:
        await zookeeper.node("/")
        for path in ("/accumulo", "/absent") * 2:
            await zookeeper.derived(path, partial(read, path), trusts_none=True)
        zookeeper.forget()
        await zookeeper.derived("/accumulo", partial(read, "/accumulo"), trusts_none=True)
    finally:
        await zookeeper.close()
    assert reads == ["/accumulo", "/absent", "/absent", "/accumulo"]


async def test_a_split_in_mid_write_loses_nothing(client, admin, table, calls):
    calls.after["startUpdate"] = lambda _: admin.tables.add_splits(table, [row(1000)])
    await client.write(table, plain(cells(range(3000))))
    assert calls.count("closeUpdate") == 2
    calls.after["startConditionalUpdate"] = lambda _: admin.tables.add_splits(table, [row(4000)])
    verdicts = await client.write_if_absent(table, if_absent(cells(range(2990, 5000))), ())
    assert verdicts == [Verdict.REJECTED] * 10 + [Verdict.ACCEPTED] * 2000
    assert await everything(client, table) == cells(range(5000))


async def test_writers_lose_nothing_to_splits_that_keep_coming(client, admin, table):
    splitting = asyncio.create_task(admin.tables.add_splits(table, map(row, range(0, 2000, 200))))

    async def write(conditional):
        written = []
        while not splitting.done():
            mark = b"%d %d" % (conditional, len(written))
            batch = [cell._replace(qualifier=mark) for cell in cells(range(0, 2000, 5))]
            if conditional:
                verdicts = await client.write_if_absent(table, if_absent(batch), ())
                assert set(verdicts) == {Verdict.ACCEPTED}
            else:
                await client.write(table, plain(batch))
            written += batch
        return written

    first, second, _ = await asyncio.gather(write(False), write(True), splitting)
    assert await client.lookup(table, [Range()], ()) == sorted(first + second)


async def test_a_split_in_mid_scan_neither_skips_nor_repeats(client, admin, table):
    await client.write(table, plain(cells(range(3000))))
    async with aclosing(client.scan(table, Range(), ())) as batches:
        seen = await anext(batches)
        await admin.tables.add_splits(table, [row(10), row(2000)])
        seen += [cell async for batch in batches for cell in batch]
    assert seen == cells(range(3000))


@pytest.mark.parametrize("pattern", [None, Pattern([Clause(family="f")])], ids=["scan", "search"])
async def test_a_reader_may_block_for_longer_than_the_timeout(client, table, calls, pattern):
    await client.write(table, plain(cells(range(1000))))
    client._cluster.timeout = 1.5

    async def block(connection):
        time.sleep(2)
        await asyncio.sleep(0.01)
        await lose_reply(connection)

    calls.after["continueScan"] = block
    how = (table, Range(), ())
    batches = client.search(*how, pattern) if pattern else client.scan(*how)
    assert [cell async for batch in batches for cell in batch] == cells(range(1000))
    assert not calls.after


@pytest.mark.parametrize("fault", ["split", "lost reply"])
async def test_an_interrupted_lookup_neither_skips_nor_repeats(client, admin, table, calls, fault):
    await admin.tables.add_splits(table, [row(1500)])
    await client.write(table, plain(cells(range(3000))))
    splits = [row(700), row(2200)]
    calls.after["continueMultiScan"] = (
        lose_reply if fault == "lost reply" else lambda _: admin.tables.add_splits(table, splits)
    )
    spans = [Range.of_row(row(number)) for number in range(0, 3000, 2)]
    assert await client.lookup(table, spans, ()) == cells(range(0, 3000, 2))
    assert calls.count("startMultiScan") > 1


async def test_after_a_lost_reply_the_session_is_ended_before_resending(client, table, calls):
    calls.after["closeUpdate"] = calls.after["conditionalUpdate"] = lose_reply
    await client.write(table, plain(cells([1])))
    assert await client.write_if_absent(table, if_absent(cells([2])), ()) == [Verdict.REJECTED]
    assert [name for name in calls if "Update" in name] == [
        *("startUpdate", "closeUpdate", "cancelUpdate", "startUpdate", "closeUpdate"),
        *("startConditionalUpdate", "conditionalUpdate", "invalidateConditionalUpdate"),
        *("startConditionalUpdate", "conditionalUpdate"),
    ]
    assert await everything(client, table) == cells([1, 2])


async def test_a_cancelled_calls_session_is_never_used_again(client, table, calls):
    async def cancel(_):
        asyncio.current_task().cancel()
        await asyncio.Event().wait()

    calls.after["conditionalUpdate"] = cancel
    await asyncio.wait(
        [asyncio.create_task(client.write_if_absent(table, if_absent(cells([1])), ()))]
    )
    assert await client.write_if_absent(table, if_absent(cells([2])), ()) == [Verdict.ACCEPTED]
    assert calls.count("startConditionalUpdate") == 2


async def test_more_tablets_than_one_metadata_batch_are_all_found(client, admin, monkeypatch):
    monkeypatch.setattr("annostream.streams.accumulo.scan._READ_AHEAD_CELLS", 5)
    table = f"t_{uuid.uuid4().hex}"
    await admin.tables.create(table, splits=map(row, range(20)))
    await client.write(table, plain(cells(range(25))))
    assert await client.lookup(table, [Range.of_row(row(n)) for n in range(25)], ()) == (
        cells(range(25))
    )
    await admin.tables.delete(table)


async def test_a_table_that_a_server_does_not_know_yet_is_not_called_missing(client, table, calls):
    async def deny(_):
        raise Refused(RefusalKind.NO_TABLE, b"")

    calls.after["setTableProperty"] = deny
    await client.tables.set_property(table, "table.custom.note", "new")
    assert calls.count("setTableProperty") == 2
    with pytest.raises(MissingTable):
        await client.tables.set_property("absent", "table.custom.note", "new")


async def test_too_old_a_version_is_refused_by_its_name(client, any_accumulo, monkeypatch):
    monkeypatch.setattr("annostream.streams.accumulo.cluster.OLDEST_VERSION", "2.1.10")
    with pytest.raises(Misconfigured, match=f"is version {any_accumulo.version}, "):
        await client.users.authorizations()


async def test_a_scan_of_a_damaged_file_ends_with_an_error(
    connect, admin, table, any_accumulo, monkeypatch
):
    monkeypatch.setattr("annostream.streams.accumulo.scan._SEARCH_TIMEOUTS", 1.25)
    await admin.write(table, plain(cells(range(100))))
    await admin.tables.flush(table)
    [file] = files_of(any_accumulo, await admin.tables.id(table))
    file.write_bytes(file.read_bytes()[:-100])

    async def stalls(batches, seconds):
        with pytest.raises(Unavailable, match=f"table {table}.*nothing for {seconds} s.*a file"):
            await anext(batches)

    async with connect(timeout=4) as client:
        await asyncio.gather(
            stalls(client.scan(table, Range(), ()), 4),
            stalls(client.search(table, Range(), (), Pattern((Clause(value="v"),))), 5),
        )
    await admin.tables.delete(table)
