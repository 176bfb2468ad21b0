"""The settings of a region, with their defaults. `docs/settings.md` is generated from them."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    ValidationInfo,
    model_validator,
)

from annostream.streams.settings.kinds import (
    MIB,
    Addresses,
    AmqpUrl,
    BrokerName,
    CredentialSettings,
    OptionalPath,
    Port,
    RedisUrl,
    RegionName,
    RelativePath,
    Section,
    TableName,
)
from annostream.streams.settings.workers import (
    CacheSettings,
    IngestSettings,
    LinkSettings,
    LogSettings,
    PeerSettings,
    ProcessorSettings,
    StatusSettings,
    TraceSettings,
)


class BrokerSettings(CredentialSettings):
    url: AmqpUrl
    """RabbitMQ's address, with the login and the virtual host. `amqps://` is TLS."""
    fallbacks: Addresses = None
    """Other nodes of the RabbitMQ cluster to try when one is down, as `HOST:PORT,HOST:PORT`."""
    exchange: BrokerName = "annotation"
    """The exchange to which annotations are published."""
    routing_key: BrokerName = "annotation"
    """The routing key with which annotations are published."""
    queue: BrokerName = "annotation.accumulo"
    """The queue that writers read."""
    queue_max_bytes: PositiveInt = 4 * 1024 * MIB
    """Above this size the writers' queue refuses messages, and producers wait. It applies when
    `init` creates the queue.
    """
    dead_letter_exchange: BrokerName = "DLX"
    """The exchange for parked messages. Their routing key is the name of the writers' queue."""
    parked_queue: BrokerName | None = None
    """The queue of parked messages. The default is the writers' queue's name plus `.dlq`."""
    parked_max_bytes: PositiveInt = 1024 * MIB
    """Above this size the parked queue refuses messages, and writers keep them in the store. It
    applies when `init` creates the queue.
    """
    invalidation_exchange: BrokerName = "annotation.invalidation"
    """The exchange to which writers publish invalidation events."""
    stored_exchange: BrokerName = "annotation.stored"
    """The exchange to which writers publish the annotations that they have stored."""
    journal: BrokerName = "annotation.journal"
    """The name of the journal, the stream that keeps a copy of stored annotations for replay."""
    journal_max_bytes: PositiveInt = 10 * 1024 * MIB
    """The journal drops its oldest messages above this size. It applies when `init` creates the
    journal.
    """
    journal_max_age: Annotated[int, Field(ge=1, le=100 * 365 * 86400)] = 14 * 86400
    """The journal drops messages after this many seconds, so that [erased bytes](erasure.md) go.
    It applies when `init` creates the journal.
    """
    journal_segment_size: PositiveInt | None = None
    """Bytes in each of the journal's segments, which is also how much padding an erasure adds. By
    default it is 8 MiB, or more in a very large journal. Set it for [an older journal](erasure.md).
    """
    timeout: PositiveFloat = 30
    """Seconds to wait for a connection or a confirm."""

    @property
    def parked(self) -> str:
        return self.parked_queue or f"{self.queue}.dlq"

    @property
    def journal_segment_bytes(self) -> int:
        """A stream drops whole segments only, and an erasure fills one, so they are small."""
        limit = self.journal_max_bytes
        usual = min(limit // 10 + 1, max(8 * MIB, limit // 2000), 500 * MIB)
        return self.journal_segment_size or usual

    @property
    def retractions(self) -> str:
        """The exchange to which tombstones are published."""
        return f"{self.exchange}.retraction"

    @property
    def retraction_queue(self) -> str:
        return f"{self.queue}.retraction"

    @property
    def last_retraction_queue(self) -> str:
        """Keeps the last message of tombstones, as a sign that the region has some."""
        return f"{self.retraction_queue}.last"

    @model_validator(mode="after")
    def _certificates_are_used(self) -> Self:
        return self._check_scheme(self.url, "amqps")


class RedisSettings(CredentialSettings):
    url: RedisUrl | None = None
    """Redis's address. Use `rediss://` for TLS. Without Redis, writers announce every duplicate."""
    sentinels: Addresses = None
    """Redis Sentinels, as `HOST:PORT,HOST:PORT`. The host in `url` is then the master's name."""
    sentinel_password: SecretStr | None = None
    """The Sentinels' own password, if they ask for one."""
    sentinel_password_file: OptionalPath = None
    """A file that holds the Sentinels' password. It overrides `sentinel_password`."""
    prefix: str = "annostream"
    """The prefix of every Redis key."""
    mark_ttl: PositiveInt = 3600
    """Seconds after storing an annotation during which writers do not announce its duplicates.
    It can be up to a quarter longer. Only writers with the same value share their marks.
    """
    timeout: PositiveFloat = 2
    """Seconds to wait for Redis before going on without it."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.sentinels and self.url is None:
            raise ValueError("sentinels need a url that names the master, such as redis://mymaster")
        return self._check_scheme(self.url, "rediss")


class KerberosSettings(Section):
    keytab: OptionalPath = None
    """A keytab of the principal, with which annostream gets and replaces its own tickets."""
    ticket_cache: Annotated[str, Field(pattern=r"^[^\x00]+$")] | None = None
    """Without a keytab: the ticket cache, such as `/run/krb5cc` or `KCM:`. The default is the one
    that `kinit` and `klist` use.
    """
    service: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]+$")] = "accumulo"
    """The first part of the servers' principal, as in `accumulo/HOST@REALM`."""
    qop: Literal["auth", "auth-int", "auth-conf"] = "auth"
    """The weakest `rpc.sasl.qop` to accept from a server."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.keytab and self.ticket_cache:
            raise ValueError("give keytab or ticket_cache, not both")
        return self


class StoreSettings(CredentialSettings):
    kind: Literal["accumulo", "sqlite"] = "accumulo"
    """Which store to use."""
    instance: str | None = None
    """Accumulo: the instance's name."""
    zookeepers: str | None = None
    """Accumulo: the ZooKeeper servers, as `HOST:PORT,HOST:PORT`."""
    user: str | None = None
    """Accumulo: the account. With Kerberos, it is the whole principal, as `NAME@REALM`."""
    password: SecretStr | None = None
    """Accumulo: the account's password."""
    tls: bool = False
    """Accumulo: connect with TLS. Setting `ca` or `certificate` also turns TLS on."""
    timeout: PositiveFloat = 60
    """Accumulo: seconds to retry a call before the store counts as down."""
    path: RelativePath = Path("annostream.sqlite")
    """SQLite: the database file."""
    authorizations: tuple[str, ...] = ()
    """SQLite: the authorizations to read with. With Accumulo, the account's own are used."""
    kerberos: KerberosSettings | None = None
    """With this section, even an empty one, annostream logs in to Accumulo with
    [Kerberos](kerberos.md). It needs `annostream[kerberos]`.
    """

    @model_validator(mode="after")
    def _accumulo_has_a_login(self) -> Self:
        needed = ["instance", "zookeepers", "user"]
        if not (self.password_file or self.kerberos):
            needed.append("password")
        missing = [name for name in needed if getattr(self, name) is None]
        if self.kind == "accumulo" and missing:
            raise ValueError(f'Accumulo needs {", ".join(missing)}; or set kind = "sqlite"')
        return self

    @model_validator(mode="after")
    def _kerberos_is_alone(self) -> Self:
        if not self.kerberos or self.kind != "accumulo":
            return self
        if self.password or self.password_file:
            raise ValueError("Kerberos takes no password. Remove it, or [store.kerberos]")
        if self.tls or self.has_tls_files:
            raise ValueError(
                'Accumulo cannot use both Kerberos and TLS. To encrypt, set qop = "auth-conf"'
            )
        if not re.fullmatch(r"[^\s\0]+@[^\s\0@]+", self.user or ""):
            raise ValueError("with Kerberos, user is the whole principal, as in name@EXAMPLE.COM")
        return self


def _in_namespace(table: str, info: ValidationInfo) -> str:
    namespace = info.data.get("namespace")
    return f"{namespace}.{table}" if namespace and "." not in table else table


_Table = Annotated[TableName, AfterValidator(_in_namespace), Field(validate_default=True)]


class TableSettings(Section):
    namespace: Annotated[str, Field(pattern=r"^[A-Za-z0-9_]*$")] | None = None
    """The namespace of every table whose name has no dot. DataWave ships with `"datawave"`, and
    `""` is Accumulo's default namespace. If it is not set, annostream uses the default namespace,
    but refuses to work if DataWave's tables are in another.
    """
    annotations: _Table = "truthmark"
    """The writer's table of annotations."""
    sources: _Table = "truthmarkSource"
    """The writer's table of sources."""
    documents: _Table = "truthmarkDocument"
    """The table in which documents are looked up by their documentId."""
    bulk_annotations: _Table = "annotation"
    """Bulk ingest's table of annotations. If it exists, reads include it."""
    bulk_sources: _Table = "annotationSource"
    """Bulk ingest's table of sources."""
    shard: _Table = "shard"
    """The table of documents and their field index, which `ingest` writes."""
    shard_index: _Table = "shardIndex"
    """The global index. With it, `get` finds a document by an indexed field."""
    shard_reverse_index: _Table = "shardReverseIndex"
    """The global index of reversed values."""
    source_family: Literal["d", "data"] = "d"
    """The column family under which sources are written. Reads accept both."""

    @property
    def changes(self) -> str:
        """The change log. Named after the annotations, so regions on one store never share it."""
        return f"{self.annotations}Log"


class WriterSettings(Section):
    batch_annotations: PositiveInt = 3000
    """The writer commits a batch once it has this many annotations."""
    batch_bytes: PositiveInt = 4 * MIB
    """The writer commits a batch once it has this many bytes of messages."""
    batch_wait: Annotated[float, Field(ge=0)] = 0.002
    """Seconds that the writer waits for more messages before it commits a partial batch."""
    prefetch: Annotated[int, Field(ge=1, le=65535)] = 15000
    """The most unacknowledged messages that a writer holds. It is fastest with room for five
    batches.
    """
    prefetch_bytes: PositiveInt = 32 * MIB
    """The writer stops reading from the broker while this many bytes wait to be processed."""
    blind_writes: bool = False
    """Write without checking what is stored, for an account that may not read the tables. Stored
    annotations can then be overwritten.
    """
    drain_timeout: PositiveFloat = 20
    """Seconds to finish the current batches after SIGTERM. Unfinished messages are redelivered."""
    host: str = "127.0.0.1"
    """The address on which the worker serves `/healthz`, `/readyz` and `/metrics`."""
    port: Port = 9310
    """The port for those routes. With 0, the worker picks a free port and logs it."""


class Settings(Section):
    """All the settings of one region."""

    region: RegionName = "local"
    """This region's name. Messages carry it to say where they began and where they were stored."""
    broker: BrokerSettings
    store: StoreSettings
    redis: RedisSettings = RedisSettings()
    tables: TableSettings = TableSettings()
    writer: WriterSettings = WriterSettings()
    cache: CacheSettings = Field(default_factory=CacheSettings)
    link: LinkSettings = LinkSettings()
    processor: ProcessorSettings = ProcessorSettings()
    ingest: IngestSettings = IngestSettings()
    status: StatusSettings = StatusSettings()
    logs: LogSettings = LogSettings()
    traces: TraceSettings = TraceSettings()
    peers: dict[RegionName, PeerSettings] = Field(default_factory=dict)
    """The regions to which links send. NAME must be the `region` setting of that peer."""

    @model_validator(mode="after")
    def _no_peer_is_this_region(self) -> Self:
        if self.region in self.peers:
            raise ValueError(f"peers.{self.region} has this region's own name. Rename one of them")
        return self
