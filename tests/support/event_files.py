"""Event files with chosen wall times, written by TensorBoard's own record writer, and stored metrics to compare."""

import rollbook


def write_events(path, began, *rows):
    """Append to a file. Rows come a second apart.

    A row is `(tag, step, value)`, or a step to purge from. A value is a number, or the fields of a summary's value.
    """
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.summary.writer.record_writer import RecordWriter

    path = path.with_name(f"events.out.tfevents.{path.name}")
    path.parent.mkdir(parents=True, exist_ok=True)
    events = [] if path.exists() else [Event(wall_time=began, file_version="brain.Event:2")]
    for time, row in enumerate(rows, began + 1):
        if isinstance(row, int):
            events.append(Event(wall_time=time, step=row, session_log=SessionLog(status=SessionLog.START)))
        else:
            fields = row[2] if isinstance(row[2], dict) else {"simple_value": row[2]}
            events.append(Event(wall_time=time, step=row[1], summary={"value": [{"tag": row[0], **fields}]}))
    with path.open("ab") as file:
        for event in events:
            RecordWriter(file).write(event.SerializeToString())
    return path


def text(words):
    tensor = {"dtype": "DT_STRING", "string_val": [words.encode()]}
    return {"tensor": tensor, "metadata": {"plugin_data": {"plugin_name": "text"}}}


def gif(data):
    return {"image": {"encoded_image_string": b"GIF89a" + data}}


def media_of(run):
    """By name, each step and its bytes."""
    by_name = {}
    for one in run.media():
        by_name.setdefault(one.name, []).append((one.step, one.read()))
    return by_name


def metrics_of(run):
    """By name, each step and value."""
    by_name = {}
    for row in run.metrics().to_pylist():
        by_name.setdefault(row["name"], []).append((row["step"], row["value"]))
    return by_name


def metrics_by_run(url):
    runs = rollbook.open(url).runs()
    assert len({run.name for run in runs}) == len(runs)
    return {run.name: metrics_of(run) for run in runs}
