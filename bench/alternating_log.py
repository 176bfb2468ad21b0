"""The `annostream` command, with a writer that skips the change log for half of its batches.

Two runs of one writer differ by more than the log costs. Batches of the same run do not.
"""

import json
import random
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from unittest import mock

from annostream import cli
from annostream.consumers.writer.recorder import Recorded, Recorder
from annostream.streams.codec.decoder import Arrival
from annostream.streams.model.tombstones import Tombstone

BATCHES_FILE = "batches.jsonl"
"""Beside the settings file. A line has a batch's time, its size, and whether it was logged."""


def main() -> None:
    config = Path(sys.argv[sys.argv.index("--config") + 1])
    # At random, since a fixed pattern could fall in step with a collection or a flush.
    dice, record = random.Random(0), Recorder.record

    async def sometimes(
        self: Recorder, arrivals: Sequence[Arrival], corrected: Iterable[Tombstone]
    ) -> list[Recorded]:
        is_logged = dice.random() < 0.5
        print(json.dumps([time.monotonic(), len(arrivals), is_logged]), file=batches, flush=True)
        if is_logged or not arrivals:
            return await record(self, arrivals, corrected)
        return [Recorded(arrivals[0].envelope.stored_in(self._region), list(arrivals), None)]

    with (
        config.with_name(BATCHES_FILE).open("w") as batches,
        mock.patch.object(Recorder, "record", sometimes),
    ):
        cli.main()


if __name__ == "__main__":
    main()
