"""The one check of the promises: a ledger against what each region holds once all has settled."""

from collections import Counter, defaultdict
from enum import StrEnum
from typing import NamedTuple

from annostream.streams.model.visibility import satisfies
from tests.ledger.conflicts import disagreements


class Rule(StrEnum):
    LOST = "lost"
    """Confirmed, and neither stored nor parked in a region that it had to reach."""
    INCOMPLETE = "incomplete"
    """Stored without its source or its index entry."""
    INVENTED = "invented"
    """Nobody sent it. So also the cells of a torn annotation, or of two mixed ones."""
    OVERWRITTEN = "overwritten"
    DOUBLED = "doubled"
    """The two tables hold different contents under one id, other than by a race."""
    OUTDATED = "outdated"
    """A newer copy of the source was confirmed."""
    UNEQUAL = "unequal"
    """The two tables hold different copies of a source."""
    UNANNOUNCED = "unannounced"
    UNLOGGED = "unlogged"
    """Stored or announced without its entry in the change log."""
    PREMATURE = "premature"
    """Announced before it could be read."""
    PARKED = "parked without cause"
    FORBIDDEN = "forbidden"
    """In a region, or before a reader, that is not cleared for it."""
    STALE = "stale"
    RESURRECTED = "resurrected"
    """Stored though it is retracted, or kept though it is erased."""
    UNRETRACTED = "unretracted"
    """A region lacks a tombstone that had to reach it, or has one that nobody sent."""
    UNPROCESSED = "unprocessed"
    """A processor's input is stored, and the output that it should give is not."""
    ORPHANED = "orphaned"
    """A processor's output is stored in its region, and the input is not."""
    UNSETTLED = "unsettled"
    """A conflict that has ended still has two latest versions, or other ones in another region."""
    RESTLESS = "restless"
    """Traffic did not stop, or went round in a circle."""


class Violation(NamedTuple):
    rule: Rule
    region: str
    detail: str

    def __str__(self):
        return f"{self.rule} in {self.region}: {self.detail}"


def check(ledger, holdings):
    """The violations. `holdings` is by region."""
    by_cells = {(v.key, v.cells): v for v in ledger.versions.values() if v.key}
    by_cells |= {(v.key, v.untimed_cells): v for v in ledger.versions.values() if v.key}
    audits = {name: _Audit(ledger, name, own, by_cells) for name, own in holdings.items()}
    found = [*_deliveries(ledger, audits)]
    stored = {name: audit.versions for name, audit in audits.items()}
    found += (Violation(Rule.UNSETTLED, *own) for own in disagreements(ledger, stored))
    for name, audit in audits.items():
        found += (Violation(rule, name, detail) for rule, detail in audit.findings())
    return found


def _deliveries(ledger, audits):
    for version in filter(lambda own: not own.original, ledger.versions.values()):
        for offer in version.offers:
            if offer.derived_from:
                yield from _derivation(ledger, audits, version, offer)
            elif offer.confirmed:
                yield from _delivery(ledger, audits, version, offer)
    for body, offers in ledger.bodies.items():
        for offer in offers:
            if offer.confirmed and body not in audits[offer.region].held.parked:
                yield Violation(Rule.LOST, offer.region, f"the body {body[:20]!r}")


def _derivation(ledger, audits, output, offer):
    home, given = audits[offer.region], offer.derived_from
    if not home.stores(given):
        if home.stores(output):
            yield Violation(Rule.ORPHANED, home.name, f"{output}, without its input")
    elif not home.stores(output):
        yield Violation(Rule.UNPROCESSED, home.name, f"{given} has no output")
    else:
        yield from _delivery(ledger, audits, output, offer)


def _delivery(ledger, audits, version, offer):
    stops = offer.waived | {
        name for name, audit in audits.items() if not any(map(audit.passes_on, version.forms))
    }
    # Parked as it was sent, it goes no further, even if another offer is stored with its own id.
    uncleared = ledger.not_cleared_for(offer.source) if offer.source else ()
    for name, audit in audits.items():
        reasons = audit.held.parked.get(version.content, ())
        if "conflict" in reasons or ("not-cleared" in reasons and name in uncleared):
            stops |= {name}
    spared = {name for name, audit in audits.items() if audit.may_have_spared(version)}
    due = {offer.region} if offer.is_bulk else ledger.reach(version, offer, stops=stops | spared)
    if version in ledger.retractions.decisions and not offer.is_restore:
        # It may have been dropped on its way. Then it is the restore that has to take it on.
        due = {offer.region}
    for name in sorted(due & audits.keys() - offer.waived):
        audit = audits[name]
        if not any(map(audit.accounts_for, version.forms)):
            yield Violation(Rule.LOST, name, f"{version}, confirmed in {offer.region}")
        elif name not in stops:
            forms, others = filter(audit.passes_on, version.forms), stops | (spared - {name})
            yield from min(([*_arrival(ledger, audit, f, offer, others)] for f in forms), key=len)


def _arrival(ledger, audit, version, offer, stops):
    name, held = audit.name, audit.held
    # A mark may spare a duplicate, also if it had an id of its own before a backup was restored.
    forms = [version, *(own for own in version.forms if own.key in held.erased)]
    if not (offer.is_replay or offer.is_bulk or any(f.content in held.announced for f in forms)):
        yield Violation(Rule.UNANNOUNCED, name, f"{version} is not in the journal")
    if not offer.source:
        return
    stops |= ledger.not_cleared_for(offer.source)
    if name in ledger.reach(version, offer, with_source=True, stops=stops) - stops:
        if (copy := audit.sources.get(offer.source)) is None:
            yield Violation(Rule.INCOMPLETE, name, f"{version} lacks its source")
        elif ledger.source_dates[offer.source].get(copy, offer.source_date) < offer.source_date:
            yield Violation(Rule.OUTDATED, name, f"the source of {version}")


class _Audit:
    """What can be said of one region alone."""

    def __init__(self, ledger, name, held, by_cells):
        self.name = name
        self.held = held
        self._ledger = ledger
        self.sources = held.loaded_sources | held.sources
        self._written, self._loaded = (
            {key: by_cells.get((key, cells)) for key, cells in table.items()}
            for table in (held.stored, held.loaded)
        )
        self._stored = dict.fromkeys(
            filter(None, (*self._written.values(), *self._loaded.values()))
        )

    def stores(self, version):
        return version in self._stored

    def accounts_for(self, version):
        if self._ledger.retractions.may_be_gone(self.name, version):
            return True
        return self.stores(version) or version.content in self.held.parked or self._settles(version)

    @property
    def versions(self):
        return list(self._stored)

    def _settles(self, version):
        settlements = self._ledger.settlements.items()
        return any(version in ended and self.stores(update) for update, ended in settlements)

    def _holders(self, key):
        return [table[key] for table in (self._written, self._loaded) if key in table]

    def _since(self, version):
        """The moment from which it could be read."""
        held, key = self.held, version.key
        places = ((self._written, held.stored_at), (self._loaded, held.loaded_at))
        return min((at.get(key, 0) for table, at in places if table.get(key) is version), default=0)

    def may_have_spared(self, version):
        """Marks outlive a restore, so a duplicate need not be announced again after one."""
        is_duplicate = version.key not in self.held.erased or any(
            own.region == self.name and (own.is_replay or own.is_bulk) for own in version.offers
        )
        return is_duplicate and version.content in self.held.announced_before_restore

    def passes_on(self, version):
        return self.stores(version) and version.content not in self.held.parked

    def findings(self):
        yield from self._annotations()
        yield from self._retractions()
        yield from self._doubles()
        yield from self._references()
        yield from self._announcements()
        yield from self._parked()
        yield from self._answers()
        yield from self._caches()
        for fault in self.held.log.faults:
            yield Rule.UNLOGGED, fault
        for cell in self.held.rewritten:
            yield Rule.OVERWRITTEN, f"the cell {cell[:3]}"
        if self.held.traffic:
            yield Rule.RESTLESS, f"{self.held.traffic} messages after healing"

    def _admitted(self, content, where):
        if (version := self._ledger.versions.get(content)) is None:
            yield Rule.INVENTED, f"an annotation {where}"
        elif not self._ledger.may_hold(self.name, version):
            yield Rule.FORBIDDEN, f"{version} {where}"
        return version

    def _annotations(self):
        held = self.held
        for key, version in (*self._written.items(), *self._loaded.items()):
            if version is None:
                yield Rule.INVENTED, f"the cells of {key}"
        for version in self._stored:
            yield from self._admitted(version.content, "in the store")
            if (version.document, version.visibility) not in held.indexed:
                yield Rule.INCOMPLETE, f"{version} lacks its index entry"
            if not held.log.has(version):
                yield Rule.UNLOGGED, f"{version} is not in the change log"
            if held.invalidated.get(version.document, -1) < self._since(version):
                yield Rule.UNANNOUNCED, f"no invalidation followed {version}"
            if version.content not in held.announced and not any(
                offer.is_replay or offer.confirmed for offer in version.offers
            ):
                yield Rule.UNANNOUNCED, f"{version} is not in the journal"

    def _retractions(self):
        name, held, sent = self.name, self.held, self._ledger.retractions
        touched = {(v.key, v.digest): v for v in (*sent.decisions, *sent.parents)}
        for key, tombstones in held.tombstones.items():
            for version in (touched.get((key, digest)) for digest in tombstones):
                if version is None or not sent.may_know(name, version):
                    yield Rule.FORBIDDEN, f"a tombstone of {version or key}"
        for version in touched.values():
            own = held.tombstones.get(version.key, {}).get(version.digest)
            low, high = sent.states(name, version)
            state = (own.erased, own.generation) if own else (False, 0)
            if version in sent.decisions and not low <= state <= high:
                yield Rule.UNRETRACTED, f"the tombstone of {version} is at {state}, not {low}"
            if sent.is_gone(name, version) and self.stores(version):
                yield Rule.RESURRECTED, f"{version} is stored"
            if own and sent.is_erased(name, version) and held.keeps_content(own):
                yield Rule.RESURRECTED, f"{version} is erased, and its content is kept"

    def _doubles(self):
        """An import takes no lock, so a writer can race it. The loader parks what it finds."""
        held = self.held
        for key, loaded in self._loaded.items():
            written = self._written.get(key)
            if not loaded or not written or written is loaded:
                continue
            written_at, loaded_at = held.stored_at.get(key, 0), held.loaded_at.get(key, 0)
            if not (
                min(offer.at for offer in written.offers) < loaded_at
                and min(offer.at for offer in loaded.offers) < written_at
            ):
                yield Rule.DOUBLED, f"{written} and {loaded} did not race"
            elif written_at < loaded_at and loaded.content not in held.parked:
                yield Rule.DOUBLED, f"{written} and {loaded} raced, and nothing is parked"

    def _references(self):
        ledger, held = self._ledger, self.held
        for source, value in (*held.sources.items(), *held.loaded_sources.items()):
            if value not in ledger.source_dates.get(source, ()):
                yield Rule.INVENTED, f"the source {source}"
        for source_hash in held.unequal_sources():
            yield Rule.UNEQUAL, f"the source {source_hash.decode()}"
        for source in sorted({*self.sources, *held.inline_sources}):
            if not ledger.may_hold_source(self.name, source):
                yield Rule.FORBIDDEN, f"the source {source}"
        explained = {(v.document, v.visibility) for v in self._stored}
        if others := held.indexed - explained:
            versions = (v for v in ledger.versions.values() if (v.document, v.visibility) in others)
            others -= {
                (v.document, v.visibility) for v in versions if ledger.may_hold(self.name, v)
            }
        for entry in sorted(others):
            yield Rule.FORBIDDEN, f"the index entry {entry}"

    def _announcements(self):
        for content, moment in self.held.announced.items():
            if (version := (yield from self._admitted(content, "in the journal"))) is None:
                continue
            if version.key in self.held.erased or self._ledger.retractions.touch(version):
                continue
            if not self._holders(version.key) or moment < self._since(version):
                yield Rule.PREMATURE, str(version)
            elif not self.stores(version):
                yield Rule.OVERWRITTEN, f"{version} was announced, and another is stored"
        for path in self.held.circles():
            yield Rule.RESTLESS, f"a message took the path {','.join(path)}"

    def _parked(self):
        for name, reasons in self.held.parked.items():
            if name in self._ledger.bodies:
                version, causes = name[:20], {"undecodable"}
            elif version := (yield from self._admitted(name, "among the parked")):
                causes = self._causes(version)
            else:
                continue
            for reason in sorted(reasons - causes, key=str):
                yield Rule.PARKED, f"{version}, as {reason}"

    def _causes(self, version):
        if version.key is None:
            return {"invalid", "oversized"}
        labels = [version.visibility, *(o.source.visibility for o in version.offers if o.source)]
        labels += self._ledger.source_labels(self.name, version)
        causes = set()
        if not all(satisfies(label, self.held.authorizations) for label in labels):
            causes.add("not-cleared")
        rivals = [own for own in self._holders(version.key) if own is not version]
        if version in self._ledger.retractions.corrections:
            return causes
        if version.key in self.held.erased or any(self._conflict(version, own) for own in rivals):
            causes.add("conflict")
        return causes

    def _conflict(self, version, holder):
        """Neither another source nor a settled version is one, unless a race has stored both."""
        if holder is None or self.stores(version):
            return True
        return holder.source_hash == version.source_hash and not self._settles(version)

    def _answers(self):
        for (region, auths), shown in self._ledger.answers.items():
            if region != self.name:
                continue
            readable = {
                source.hash
                for source in self._ledger.source_dates
                if self._ledger.may_hold_source(region, source)
                and satisfies(source.visibility, auths)
            }
            for content, source_hash in sorted(shown):
                version = yield from self._admitted(content, "in an answer")
                if version and not satisfies(version.visibility, auths):
                    yield Rule.FORBIDDEN, f"{version} was shown to {sorted(auths)}"
                if source_hash and source_hash not in readable:
                    yield Rule.FORBIDDEN, f"the source of {version} was shown to {sorted(auths)}"

    def _caches(self):
        """A written annotation that was parked may be shown still, unless another is stored."""
        by_document = defaultdict(list)
        for version in self._stored if self.held.cached else ():
            by_document[version.document[0]].append(version)
        parked = filter(None, map(self._ledger.versions.get, self.held.parked))
        lingering = {version.content for version in parked if not self._holders(version.key)}
        # Nobody tells the nodes of a restore.
        lingering |= {
            v.content for v in self._ledger.versions.values() if v.key in self.held.erased
        }
        for auths, document_id, contents, applied in self.held.cached:
            due = [v for v in by_document[document_id] if satisfies(v.visibility, auths)]
            if applied is None:
                extra = Counter(contents) - Counter(v.content for v in due)
            else:
                due = [v for v in due if self._since(v) < applied.get(v.document, 0)]
                extra = {}
            answer = f"an answer for {document_id} to {sorted(auths)}"
            if missing := [str(version) for version in due if version.content not in contents]:
                yield Rule.STALE, f"{answer} lacks {', '.join(missing)}"
            if extra.keys() - lingering:
                yield Rule.STALE, f"{answer} has more than the store"
