"""TensorBoard's event files."""

import time
from pathlib import Path

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary


class EventLog:
    """A synchronous writer: a full disk must raise in the loop, not in a background thread."""

    def __init__(self, directory: Path, step: int) -> None:
        directory.mkdir(exist_ok=True)
        self._writer = EventsWriter(str(directory.resolve() / "events"))
        # START makes TensorBoard discard an earlier attempt's events from this step on.
        start = SessionLog(status=SessionLog.START)
        self._writer.write_event(Event(wall_time=time.time(), step=step + 1, session_log=start))

    def write(self, step: int, values: dict[str, float]) -> None:
        summary = Summary(value=[Summary.Value(tag=k, simple_value=v) for k, v in values.items()])
        self._writer.write_event(Event(wall_time=time.time(), step=step, summary=summary))
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
