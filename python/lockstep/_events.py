"""Reads the events that trainrun and the trainer send on standard error; see proto/control.proto."""

import base64
import json
from collections.abc import Iterator
from typing import NamedTuple

CALLER_VARIABLE = "LOCKSTEP_CALLER_EVENTS"
PREFIX = b"\036lockstep "


class Event(NamedTuple):
    kind: str  # The kind is one of LauncherEvent's, or OUTPUT for a line that is meant for people.
    text: str
    step: int = 0
    last_step: int = 0


class EventReader:
    """Turns one stream, which arrives in pieces, into events."""

    def __init__(self) -> None:
        self.unfinished = b""
        self.texts: dict[int, bytes] = {}  # The texts that will be continued are kept by their id.

    def feed(self, piece: bytes) -> Iterator[Event]:
        *lines, self.unfinished = (self.unfinished + piece.replace(b"\0", b"")).split(b"\n")
        for line in lines:
            output, is_event, rest = line.partition(PREFIX)
            try:
                event = json.loads(rest) if is_event else None
            except ValueError:  # A process that was killed has left half a line.
                event = None
            if output or not is_event:
                yield Event("OUTPUT", output.decode(errors="replace"))
            if event is None:
                continue
            text = self.texts.pop(event.get("id", 0), b"") + base64.b64decode(event.get("text", ""))
            if event.get("continues"):
                self.texts[event.get("id", 0)] = text
            else:
                steps = (int(event.get(name, 0)) for name in ("step", "last_step"))
                yield Event(event["kind"], text.decode(errors="replace"), *steps)
