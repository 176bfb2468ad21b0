"""Checks a job before any of it is imported. Accumulo itself looks at no file's content."""

from collections.abc import Iterator
from contextlib import contextmanager

from annostream.producers.bulk.folder import Job, flagged_inputs
from annostream.producers.bulk.job import (
    DOCUMENTS,
    MANIFEST,
    MAP_FILES,
    QUEUED,
    JobTable,
    Manifest,
    Role,
)
from annostream.streams.accumulo.imports import LOAD_MAP
from annostream.streams.accumulo.rfile import RFile
from annostream.streams.errors import BadInput
from annostream.streams.settings.schema import TableSettings
from annostream.streams.support.text import mention


def check_names(manifest: Manifest, names: TableSettings) -> None:
    for table in manifest.tables:
        if (ours := getattr(names, table.role)) != table.name:
            raise BadInput(
                f"it is for table {table.name}, but tables.{table.role} is {ours} here. "
                "Write and load it with the same settings."
            )


def check_files(job: Job, manifest: Manifest) -> None:
    """Raises BadInput. Files whose import has begun were checked then, and may be gone."""
    flagged_inputs(job)
    _check_digest(job, job.path(DOCUMENTS), manifest.documents_sha256)
    if manifest.queued_sha256:
        _check_digest(job, job.path(QUEUED), manifest.queued_sha256)
    for table in manifest.tables:
        if not job.has_begun(table):
            _check_table(job, table)
    listed = {table.name for table in manifest.tables}
    _check_nothing_else(job, job.path(MAP_FILES), listed)


def visibilities(job: Job, manifest: Manifest) -> set[bytes]:
    """Of its annotations, which the document index repeats in fewer cells, and of their sources."""
    found: set[bytes] = set()
    for table in manifest.tables:
        if table.role in (Role.DOCUMENTS, Role.SOURCES) and not job.has_begun(table):
            for name in table.files:
                with opened(job, table, name) as file:
                    found.update(cell.visibility for cells in file.blocks() for cell in cells)
    return found


@contextmanager
def opened(job: Job, table: JobTable, name: str) -> Iterator[RFile]:
    path = f"{job.table_folder(table.name)}/{name}"
    with job.files.reading(job.needed(path)) as file:
        yield RFile(job.relative(path), file)


def _check_table(job: Job, table: JobTable) -> None:
    folder = job.table_folder(table.name)
    for name, digest in table.files.items():
        path = job.needed(f"{folder}/{name}")
        try:
            with opened(job, table, name) as file:
                file.check()
        except BadInput as error:
            raise BadInput(f"{error} Write the job again.") from None
        _check_digest(job, path, digest)
    _check_nothing_else(job, folder, {*table.files, LOAD_MAP})


def _check_digest(job: Job, path: str, digest: str) -> None:
    if job.sha256(path) != digest:
        raise BadInput(
            f"{job.relative(path)} is not the file that was written. Write the job again."
        )


def _check_nothing_else(job: Job, folder: str, listed: set[str]) -> None:
    """It would be deleted with the job, and never loaded."""
    for entry in job.files.entries(folder):
        if entry.name not in listed and not entry.name.startswith("."):
            name = mention(job.relative(entry.path))
            raise BadInput(f"{name} is not listed in {MANIFEST}. Take it out of the job.")
