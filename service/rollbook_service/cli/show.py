"""`rollbook show`."""

from collections.abc import Sequence
from typing import Any

import click

from rollbook import RollbookError, Rollout, StoredRun
from rollbook._base.errors import NotFound
from rollbook._measures.envs import TRANSFORMED
from rollbook._reading.stored_run import overview
from rollbook.analysis._jsonl import step_document
from rollbook_service.cli import output, statistics
from rollbook_service.cli.options import json_option, open_book, project_option, superseded_option, url_option

_STREAM_COLUMNS = ["stream", "name", "phase", "env_id", "lanes", "sample", "observation_space", "action_space"]
_INDENT = "  "


@click.command()
@click.argument("run")
@click.option("--episode", type=click.IntRange(0, 2**63 - 1), metavar="N", help="Print this episode, step by step.")
@click.option("--stream", metavar="NAME", help="The episode's stream, by id or name, if several have that number.")
@url_option
@project_option
@superseded_option
@json_option
def command(
    run: str,
    episode: int | None,
    stream: str | None,
    url: str | None,
    project: str | None,
    superseded: bool,
    as_json: bool,
) -> None:
    """Sum up a run, or print one of its episodes. RUN is an id or a name."""
    if stream is not None and episode is None:
        raise click.UsageError("--stream chooses among episodes, so it needs --episode")
    try:
        stored = open_book(url, project).run(run)
    except ValueError as error:
        raise RollbookError(str(error)) from None
    with output.progress("reading"):
        if episode is None:
            described = _describe_run(stored, superseded)
        else:
            described = _describe_rollout(find_rollout(stored, episode, stream, superseded))
    if as_json and episode is not None:
        output.print_json(described | {"steps": list(map(step_document, described["steps"]))})
    elif as_json:
        output.print_json(described)
    elif episode is None:
        _print_run(described)
    else:
        _print_rollout(described)


def _describe_run(run: StoredRun, superseded: bool) -> dict[str, Any]:
    streams = run.scan("streams", columns=[*_STREAM_COLUMNS, "created_at"], superseded=superseded).read_all()
    return overview(run) | {
        "notes": run.notes,
        "config": run.config,
        "config_changes": run.config_changes,
        "writers": run.writers,
        "streams": streams.sort_by("created_at").select(_STREAM_COLUMNS).to_pylist(),
        "phases": statistics.by_phase(run, superseded),
        "metrics": statistics.by_metric(run, superseded),
        "qtables": [
            {"agent": saved.agent, "version": saved.version, "step": saved.step, "saved_at": saved.saved_at}
            for saved in run.qtables(superseded=superseded)
        ],
        "files": _files(run, superseded),
    }


def _files(run: StoredRun, superseded: bool) -> list[dict[str, Any]]:
    versions = run.scan("files", columns=["name", "kind", "step", "size"], superseded=superseded).read_all()
    found = versions.group_by(["name", "kind"]).aggregate([("step", "count"), ("step", "max"), ("size", "sum")])
    names = {"step_count": "versions", "step_max": "last_step", "size_sum": "size_bytes"}
    rows: list[dict[str, Any]] = found.rename_columns(names).sort_by("name").to_pylist()
    return rows


def _print_run(run: dict[str, Any]) -> None:
    output.print_line(run["name"], bold=True)
    rows = f"{output.counted(run['steps'], 'step')}, {output.counted(run['episodes'], 'episode')}"
    facts = {name: run[name] for name in ("id", "project", "group", "user")} | {
        "tags": ", ".join(run["tags"]),
        "state": f"{run['state']}, last heard {output.age_text(run['heard_at'])}",
        "started": f"{run['started_at']:%Y-%m-%d %H:%M:%S} UTC" if run["started_at"].timestamp() else "unknown",
        "recorded": f"{rows}, {output.size_text(run['size_bytes'])}",
        "dropped": output.drops_text(run["dropped"]) or "nothing",
    }
    output.print_table((), [fact for fact in facts.items() if fact[1]], indent=_INDENT)
    _print_section("Notes", (), [[line] for line in run["notes"].splitlines()])
    config = [(key, "null" if value is None else value) for key, value in run["config"].items()]
    _print_section("Config", (), config)
    for change in run["config_changes"]:
        _print_config_change(change)
    _print_records(
        "Streams",
        run["streams"],
        [name for name in _STREAM_COLUMNS if name != "name"],
        optional=("sample", "lanes", "observation space", "action space"),
    )
    _print_scores(run["phases"])
    _print_records("Metrics", run["metrics"])
    versions = [saved | {"saved_at": f"{saved['saved_at']:%Y-%m-%d %H:%M:%S} UTC"} for saved in run["qtables"]]
    _print_records("Q-tables", [saved | {"agent": output.value_text(saved["agent"])} for saved in versions])
    _print_records("Files and media", run["files"])


def _print_config_change(change: dict[str, Any]) -> None:
    def cell(entries: dict[str, Any], key: str) -> Any:
        return (
            "(not set)" if key not in entries else "null" if entries[key] is None else output.value_text(entries[key])
        )

    before, after = change["before"], change["after"]
    resumed = "" if change["resume_step"] is None else f", resumed from step {change['resume_step']:,}"
    title = f"Config of the attempt of {change['started_at']:%Y-%m-%d %H:%M:%S} UTC{resumed}"
    rows = [(key, cell(before, key), cell(after, key)) for key in before | after]
    _print_section(title, ("key", "before", "after"), rows)


def _print_scores(phases: list[dict[str, Any]]) -> None:
    for title, metric in (("Scores", "score"), ("Transformed rewards", TRANSFORMED)):
        if rows := [row for row in phases if row.get("metric", "score") == metric]:
            _print_records(title, rows, [name for name in rows[0] if name != "metric"])


def _print_records(
    title: str, records: list[dict[str, Any]], names: Sequence[str] = (), optional: Sequence[str] = ()
) -> None:
    names = names or (list(records[0]) if records else [])
    rows = [[_rounded(record[name]) for name in names] for record in records]
    _print_section(title, [name.replace("_", " ") for name in names], rows, optional)


def _rounded(value: Any) -> Any:
    return output.number_text(value) if isinstance(value, (int, float)) else value


def _print_section(
    title: str, header: Sequence[str], rows: Sequence[Sequence[Any]], optional: Sequence[str] = ()
) -> None:
    if rows:
        output.print_line()
        output.print_line(title, bold=True)
        output.print_table(header, rows, indent=_INDENT, optional=optional)


def find_rollout(run: StoredRun, episode: int, stream: str | None, superseded: bool) -> Rollout:
    try:
        return run.rollout(episode, stream, superseded=superseded)
    except NotFound as error:  # its remedy is worded for Python
        message = str(error).replace("as stream=", "as --stream").replace("episodes() lists", "`rollbook sql` can list")
        raise RollbookError(message) from None


def _describe_rollout(rollout: Rollout) -> dict[str, Any]:
    names = ("run", "stream", "episode", "agents", "seed", "params", "repeat", "env_config", "metrics")
    return {name: getattr(rollout, name) for name in names} | {"steps": list(rollout)}


def _print_rollout(rollout: dict[str, Any]) -> None:
    steps = rollout["steps"]
    length = output.counted(len(steps), "step") if steps else "its steps were not kept"
    output.print_line(f"Episode {rollout['episode']} of {rollout['stream']}: {length}", bold=True)
    facts = [(name, rollout[name]) for name in ("seed", "params", "repeat", "env_config", "metrics")]
    output.print_table((), [(name, value) for name, value in facts if _is_given(value)], indent=_INDENT)
    rows = [
        {
            "t": step.t,
            "stage": step.stage,
            "agent": agent if len(rollout["agents"]) > 1 else None,
            "obs": step.observations.get(agent),
            "action": step.actions.get(agent),
            "reward": step.rewards.get(agent),
            "end": _end(step.terminations.get(agent), step.truncations.get(agent)),
            "info": step.infos.get(agent) or None,
            "extras": step.extras.get(agent),
        }
        for step in steps
        for agent in step.terminations or [None]  # every agent's row has its flags
    ]
    header = [name for name in (rows[0] if rows else ()) if any(row[name] is not None for row in rows)]
    _print_section("Steps", header, [[row[name] for name in header] for row in rows])
    messages = [(step.t, *message, message.payload_type) for step in steps for message in step.messages]
    _print_section("Messages", ("t", "sender", "receiver", "payload", "type"), messages)


def _end(terminated: bool | None, truncated: bool | None) -> str | None:
    return "terminated" if terminated else "truncated" if truncated else None


def _is_given(value: Any) -> bool:
    return bool(value) if isinstance(value, dict) else value is not None
