"""The servers' Thrift methods, and the faults that one call of them can raise.

An `Operation` retries each fault or turns it into one of our errors, so none leaves the client.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

from annostream.streams.accumulo.encoding import read_cells
from annostream.streams.accumulo.thrift import Shortcuts, Struct, struct

NO_TRACE = struct({})


class Transient(Exception):
    """Another try may work. The message says what was in the way."""


class Lost(Transient):
    """The connection failed, so a request may or may not have run."""


class HungUp(Lost):
    """The other end closed the connection: the server died, or a frame was over its limit."""


class NoSession(Transient):
    """The server has forgotten a scan or an update session."""


class Stalled(Exception):
    """A scan is answered with nothing, again and again, as it is if a file cannot be read."""

    def __init__(self, address: str, seconds: float) -> None:
        super().__init__(
            f"the scan on {address} returned nothing for {seconds:g} s. Look in that server's log "
            "for a file that it cannot read. If it is only slow, raise store.timeout"
        )


class ServerFault(Exception):
    """The server failed on a request, and says why only in its own log."""


class Security(IntEnum):
    """Accumulo's SecurityErrorCode."""

    BAD_CREDENTIALS = 1
    DENIED = 2
    NO_USER = 3
    USER_EXISTS = 5
    BAD_AUTHORIZATIONS = 7
    WRONG_INSTANCE = 8
    NO_TABLE = 9
    INVALID_TOKEN = 11
    NO_NAMESPACE = 18


class Denied(Exception):
    """A ThriftSecurityException."""

    def __init__(self, code: int) -> None:
        super().__init__(code)
        self.code = code


class RefusalKind(IntEnum):
    """Accumulo's TableOperationExceptionType."""

    EXISTS = 0
    NO_TABLE = 1
    OTHER = 6
    NAMESPACE_EXISTS = 7
    NO_NAMESPACE = 8
    CONCURRENT_MERGE = 11


class Refused(Exception):
    """A ThriftTableOperationException, or a property that the manager will not take."""

    def __init__(self, kind: int, description: bytes) -> None:
        super().__init__(description.decode(errors="replace") or f"reason {kind}")
        self.kind = kind


def denied(thrown: Struct) -> Exception:
    return Denied(thrown.get(2, 0))


def refused(thrown: Struct) -> Exception:
    return Refused(thrown.get(4, RefusalKind.OTHER), thrown.get(5, b""))


def bad_property(thrown: Struct) -> Exception:
    return Refused(RefusalKind.OTHER, thrown.get(3, b""))


def no_session(_: Struct) -> Exception:
    return NoSession("a tablet server dropped the session")


def not_serving(_: Struct) -> Exception:
    return Transient("a tablet is splitting or moving")


def busy(_: Struct) -> Exception:
    return Transient("a tablet server is too busy to scan")


def not_active(_: Struct) -> Exception:
    return Transient("the manager is not active yet")


class Method(NamedTuple):
    """A remote method. `throws` has the exceptions that it declares, in the order of their ids."""

    name: str
    throws: tuple[Callable[[Struct], Exception], ...] = ()
    shortcuts: Shortcuts | None = None
    oneway: bool = False


START_UPDATE = Method("tablet:startUpdate", (denied,))
APPLY_UPDATES = Method("tablet:applyUpdates", oneway=True)
CLOSE_UPDATE = Method("tablet:closeUpdate", (no_session,))
CANCEL_UPDATE = Method("tablet:cancelUpdate")
START_CONDITIONAL = Method("tablet:startConditionalUpdate", (denied,))
CONDITIONAL_UPDATE = Method("tablet:conditionalUpdate", (no_session,))
INVALIDATE_CONDITIONAL = Method("tablet:invalidateConditionalUpdate")
GET_STATUS = Method("tablet:getTabletServerStatus", (denied,))
SPLIT_TABLET = Method("tablet:splitTablet", (denied, not_serving))

START_SCAN = Method("scan:startScan", (denied, not_serving, busy), {0: {2: {1: read_cells}}})
CONTINUE_SCAN = Method("scan:continueScan", (no_session, not_serving, busy), {0: {1: read_cells}})
CLOSE_SCAN = Method("scan:closeScan", oneway=True)
START_MULTI_SCAN = Method("scan:startMultiScan", (denied,), {0: {2: {1: read_cells}}})
CONTINUE_MULTI_SCAN = Method("scan:continueMultiScan", (no_session,), {0: {1: read_cells}})
CLOSE_MULTI_SCAN = Method("scan:closeMultiScan", (no_session,))

_MANAGER = (denied, refused, not_active)
BEGIN_FATE = Method("fate:beginFateOperation", (denied, not_active))
EXECUTE_FATE = Method("fate:executeFateOperation", _MANAGER)
WAIT_FOR_FATE = Method("fate:waitForFateOperation", _MANAGER)
FINISH_FATE = Method("fate:finishFateOperation", (denied, not_active))
INITIATE_FLUSH = Method("mgr:initiateFlush", _MANAGER)
WAIT_FOR_FLUSH = Method("mgr:waitForFlush", _MANAGER)
GET_MANAGER_STATS = Method("mgr:getManagerStats", (denied, not_active))
SET_TABLE_PROPERTY = Method("mgr:setTableProperty", (*_MANAGER, bad_property))

GET_TABLE_CONFIGURATION = Method("client:getTableConfiguration", (refused, denied))
CREATE_USER = Method("client:createLocalUser", (denied,))
DROP_USER = Method("client:dropLocalUser", (denied,))
CHANGE_AUTHORIZATIONS = Method("client:changeAuthorizations", (denied,))
GET_AUTHORIZATIONS = Method("client:getUserAuthorizations", (denied,))
GRANT = Method("client:grantTablePermission", (denied, refused))
REVOKE = Method("client:revokeTablePermission", (denied, refused))
HAS_NAMESPACE_PERMISSION = Method("client:hasNamespacePermission", (denied, refused))
HAS_PERMISSION = Method("client:hasTablePermission", (denied, refused))
