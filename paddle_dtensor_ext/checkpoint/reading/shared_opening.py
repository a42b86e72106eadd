"""Ranks that load the same URL let one of them ask the store for its listings and headers."""

import contextlib
import pickle
from typing import Any

from ...comm.transport import host_bytes
from ...errors import CheckpointError
from ...layout.runs import Runs, from_runs
from ...runtime import world
from ...storage import Checkpoint, StoredTensor
from ...storage.folders import snapshot_of
from ...storage.formats.native.reading import NativeCheckpoint
from ...storage.opening import open_place
from ...storage.paths import Options, is_url, place_of
from ...storage.remote import hub
from ...storage.remote.reading import in_parallel
from ...storage.remote.url import Url
from .. import coordinator
from .same_source import fingerprint


class SharedOpening:
    """All ranks call `share` if any made a `request`. After that, `source` asks the store nothing."""

    def __init__(self, source: Any, options: Options) -> None:
        self._source, self._options = source, options
        self._url: Url | None = None
        self._opened: Checkpoint | None = None

    def request(self) -> dict[str, list[str]] | None:
        if world.is_single_process() or not is_url(self._source) or hub.is_repository(self._source):
            return None
        place = place_of(self._source, self._options)
        if not isinstance(place, Url):
            return None
        self._url = place
        return {"url": [fingerprint([place.store.url, place.path, repr(place.store.options)])]}

    def share(self, teams: dict[str, Runs]) -> None:
        team = list(from_runs(next(iter(teams.values()), [])))

        def ask() -> None:
            if team[:1] == [world.rank()]:
                assert self._url is not None
                self._url = snapshot_of(self._url)
                self._opened = open_place(self._url)
                if not isinstance(self._opened, NativeCheckpoint):
                    in_parallel(_locate, self._opened.values())

        coordinator.exchange("load", ask)
        if self._url is not None:
            answers = host_bytes.broadcast(pickle.dumps(self._url.store.answers), team)
            self._url = Url(self._url.store.snapshot(pickle.loads(answers)), self._url.path)

    def source(self) -> Any:
        if self._opened is not None:
            return self._opened
        return self._source if self._url is None else open_place(self._url)


def _locate(tensor: StoredTensor) -> None:
    """Some formats read a header only for a tensor that is wanted. A fault is left for a rank that wants it."""
    with contextlib.suppress(CheckpointError):
        tensor.signature()
