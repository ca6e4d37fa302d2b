"""A config is kept entry by entry, without its secrets, and is never what keeps a run out of the store."""

import argparse
import collections
import dataclasses
import datetime
import decimal
import functools
import json
import os
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rollbook
from rollbook._protocol import batches
from rollbook._writer.provenance import describe_writer
from rollbook._writer.settings import check_settings
from support.configs import stored_config
from support.disks import files_of
from support.exactness import assert_same

Login = collections.namedtuple("Login", ["user", "password"])


@dataclasses.dataclass
class Net:
    widths: tuple = (64, 64)
    activation: object = json.dumps


class Opaque:
    def method(self):
        pass


class Wordy:
    def __repr__(self):
        return f"Wordy(hook={json.loads!r})"


class Fickle(dict):
    def __getitem__(self, key):
        if key == "bad":
            raise RuntimeError("not today")
        return super().__getitem__(key)


def nested(levels, leaf, wrap=lambda value: [value]):
    return functools.reduce(lambda value, _: wrap(value), range(levels), leaf)


def test_the_standard_librarys_configs_are_mappings_at_any_depth(store):
    config = SimpleNamespace(
        args=argparse.Namespace(net=Net(), more=[SimpleNamespace(out=Path("/data/a b"))]),
        kinds={Path("k"): Net, "method": Opaque().method, "module": json, "dtype": np.dtype("float32")},
        schedule=functools.partial(json.dumps, 1, indent=2),
        day=datetime.date(2020, 1, 2),
        price=decimal.Decimal("1.50"),
    )
    assert stored_config(store, config) == (
        {
            "args": {"net": {"widths": (64, 64), "activation": "json.dumps"}, "more": [{"out": "/data/a b"}]},
            "kinds": {
                "k": f"{__name__}.Net",
                "method": f"{__name__}.Opaque.method",
                "module": "json",
                "dtype": "float32",
            },
            "schedule": {"function": "json.dumps", "args": [1], "keywords": {"indent": 2}},
            "day": "2020-01-02",
            "price": "1.50",
        },
        {},
        [],
    )


def test_no_address_is_kept(store):
    config = {"a": Opaque(), "b": {Wordy()}, "c": np.array([Opaque()]), Opaque(): 1}
    kept, dropped, (warning,) = stored_config(store, config)
    name = f"<{__name__}.Opaque object>"
    assert (kept, dropped) == ({"a": name, "b": {"Wordy(hook=<function loads>)"}, "c": [name], name: 1}, {})
    assert "only the repr" in warning


def test_an_entry_that_cannot_be_read_costs_only_itself(url):
    ring = SimpleNamespace(n=1)
    ring.next = ring
    config = {"in": Fickle(bad=0, good=1), "ring": ring, "deep": nested(40, 0), "void": np.zeros((10**9, 0)), "lr": 0.1}
    kept, dropped, (warning,) = stored_config(url, config)
    assert kept == {
        "in": {"bad": None, "good": 1},
        "ring": {"n": 1, "next": None},
        "deep": nested(31, None),
        "void": None,
        "lr": 0.1,
    }
    assert dropped == {"config values": 4}
    assert "'in/bad' (RuntimeError: not today)" in warning


def test_a_strict_run_raises_for_an_entry_that_cannot_be_read_and_not_for_a_secret(store):
    with pytest.raises(rollbook.RollbookError, match="'bad'"):
        rollbook.init(url=store, config=Fickle(bad=0), strict=True)
    assert not store.exists()
    assert stored_config(store, {"password": "x"}, strict=True)[:2] == ({"password": "***"}, {})


@pytest.mark.parametrize("nothing", [None, {}, SimpleNamespace()])
def test_the_config_is_that_of_the_first_writer_that_gives_one(store, nothing):
    for config in (nothing, {"lr": 1}, {"lr": 2}):
        rollbook.init(url=store, id="r", config=config).finish()
    assert rollbook.open(store).run("r").config == {"lr": 1}


SECRET_NAMES = [
    "api_key",
    "apiKey",
    "APIKey",
    "OPENAI_API_KEY",
    "wandb.api-key",
    "wandb_key",
    "api_key_2",
    "aws_secret_access_key",
    "AWS_ACCESS_KEY_ID",
    "password",
    "db_password",
    "PGPASSWORD",
    "passwd",
    "db_pass",
    "client_secret",
    "secret",
    "token",
    "hf_token",
    "accessToken",
    "use_auth_token",
    "SLACK_BOT_TOKEN",
    "private_key",
    "Authorization",
    "credentials",
    "wandbkey",
    "dbpass",
    "bottoken",
    "hftoken",
    "groq_key",
    "deepseek_key",
    "github_token_readonly",
    "token_prod",
    "api_keys_per_team",
]
SECRETS_INSIDE = {
    "postgres://me:hunter2@host:5432/db": "postgres://me:***@host:5432/db",
    "redis://:hunter2@[::1]": "redis://:***@[::1]",
    "amqp://me@lab.org:hun@ter2@host/a": "amqp://me@lab.org:***@host/a",
    "postgres://me:12#hunter2@host/db": "postgres://me:***@host/db",
    "postgresql+psycopg://me:2024/hunter2@host/db": "postgresql+psycopg://me:***@host/db",
    "amqp://me:/hunter2@host": "amqp://me:***@host",
    "me:hunter2@tcp(host:3306)/db": "me:***@tcp(host:3306)/db",
    "mysql://me:hunter2@tcp(host:3306)/db": "mysql://me:***@tcp(host:3306)/db",
    "s3://me:hunter2/x@bucket/a": "s3://me:***@bucket/a",
    "https://hunter2hunter2hunter2@host/repo.git": "https://***@host/repo.git",
    "https://host/a?x=1&access_token=hunter2&y=2": "https://host/a?x=1&access_token=***&y=2",
    "https://host/a?X-Amz-Signature=hunter2": "https://host/a?X-Amz-Signature=***",
    "host=db password=hunter2 user=me": "host=db password=*** user=me",
    "Server=db;Pwd=hunter2;": "Server=db;Pwd=***;",
    "train.py --token hunter2 --lr 0.1": "train.py --token *** --lr 0.1",
    '{"api_key": "hunter2 x", "n": 1}': '{"api_key": "***", "n": 1}',
    "Authorization: Bearer hunter2": "Authorization: Bearer ***",
    "hf_" + "hunter2" * 5: "***",
    "-----BEGIN RSA PRIVATE KEY-----\nhunter2\n-----END RSA PRIVATE KEY-----": "***",
}
NO_SECRETS = {
    "use_cls_token": True,
    "eos_token": "</s>",
    "pad_token": "PAD",
    "tool_token": "<|tool|>",
    "bos_token_id": 1,
    "token": 7,
    "max_tokens": 512,
    "stop_tokens": ["END"],
    "tokenizer": "gpt2",
    "token_mixer": "mlp",
    "sort_key": "length",
    "obs_keys": ["pixels"],
    "key": "reward",
    "monkey": "see",
    "forward_pass": "fused",
    "author": "ada",
    "secret_word": "apple",
    "api_key": None,
    "password": "",
    "use_auth_token": False,
    "password_file": "/run/secrets/db",
    "api_key_env": "OPENAI_API_KEY",
    "max_password_attempts": 5,
    "api_keys_per_worker": 3,
    "end_of_turn_token": "end",
    "start_of_text_token": "go",
    "bypass": "encoder",
    "database": "postgres://host:5432/db?user=ada@lab.org",
    "repo": "ssh://git@host:22/lab/repo@main",
    "page": "https://host:8080/users/@ada?sort_key=name",
    "command": "train.py --eos-token </s> --use-auth-token --max-tokens 5 token=false",
    "env": "risk-sensitive-cartpole-with-a-long-name-v1",
}


def test_secrets_are_masked_at_any_depth_with_one_warning(store, monkeypatch):
    monkeypatch.setenv("LAB_API_KEY", "from-hunter2-env")
    config = {
        "named": [dict.fromkeys(SECRET_NAMES, "hunter2")],
        "inside": tuple(SECRETS_INSIDE),
        "argv": ["--api-key", "hunter2", "--password=hunter2", "--seed", "1"],
        "headers": [("X-Api-Key", "hunter2"), ("Accept", "text")],
        "env": [{"name": "HF_TOKEN", "value": "hunter2"}],
        "wandb": {"key": "hunter2", "project": "p"},
        "secrets": {"any": ["hunter2"], "count": 2},
        "login": Login("me", 1234),
        "copied": [f"k{os.environ['LAB_API_KEY']}", "is 12-hunter2-34"],
        "late": {"token": "12-hunter2-34"},
        "ftp://me:hunter2@host": 1,
    }
    kept, dropped, (warning,) = stored_config(store, config)
    assert kept == {
        "named": [dict.fromkeys(SECRET_NAMES, "***")],
        "inside": tuple(SECRETS_INSIDE.values()),
        "argv": ["--api-key", "***", "--password=***", "--seed", "1"],
        "headers": [("X-Api-Key", "***"), ("Accept", "text")],
        "env": [{"name": "HF_TOKEN", "value": "***"}],
        "wandb": {"key": "***", "project": "p"},
        "secrets": {"any": ["***"], "count": 2},
        "login": ("me", "***"),
        "copied": ["k***", "is ***"],
        "late": {"token": "***"},
        "ftp://me:***@host": 1,
    }
    assert not dropped
    assert "'named/0/api_key'" in warning
    assert "hunter2" not in warning
    assert not any(b"hunter2" in data for data in files_of(store).values())
    assert config["wandb"]["key"] == "hunter2"


def test_secrets_are_masked_in_bytes_and_in_arrays_of_text(store):
    config = {
        "inside": [b"\xff " + text.encode() for text in SECRETS_INSIDE],
        "hosts": np.array([["ftp://me:hunter2@host", "other"]]),
        "raw hosts": np.array([b"ftp://me:hunter2@host"]),
        "environb": {b"API_KEY": b"12-hunter2-34", b"ftp://me:hunter2@host": 1},
        "copied": "is 12-hunter2-34",
        "ordinary": (bytes(range(256)), np.array(["left", "up"], "U9")),
    }
    assert_same(
        stored_config(store, config)[0],
        {
            "inside": [b"\xff " + text.encode() for text in SECRETS_INSIDE.values()],
            "hosts": np.array([["ftp://me:***@host", "other"]]),
            "raw hosts": np.array([b"ftp://me:***@host"]),
            "environb": {b"API_KEY": "***", b"ftp://me:***@host": 1},
            "copied": "is ***",
            "ordinary": config["ordinary"],
        },
    )
    assert not any(b"hunter2" in data for data in files_of(store).values())


def test_what_only_sounds_like_a_secret_stays(store, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "cartpole")
    assert stored_config(store, NO_SECRETS) == (NO_SECRETS, {}, [])


def test_an_annotation_is_read_and_masked_as_a_config_is(store):
    with warnings.catch_warnings(record=True) as caught, rollbook.init(url=store, id="r") as run:
        warnings.simplefilter("always")
        recorder = run.recorder()
        recorder.reset(0)
        recorder.annotate(params=SimpleNamespace(net=Net(), token="x"), env_config=[Fickle(bad=0, map=Path("m"))])
        recorder.step(0, 1, 1.0, True, False)
    stored = rollbook.open(store).run("r")
    (rollout,) = stored.rollouts()
    assert rollout.params == {"net": {"widths": (64, 64), "activation": "json.dumps"}, "token": "***"}
    assert (rollout.env_config, stored.dropped) == ([{"bad": None, "map": "m"}], {"annotations": 1})
    assert len(caught) == 2


ODD_KEYS = [
    nested(40, 0, lambda value: (value,)),
    nested(40, 0, lambda value: frozenset([value])),
    Opaque(),
    Net,
    2**3000,
]
ODD_VALUES = [
    np.zeros((10**9, 0)),
    np.zeros((10**9, 0), "S0"),
    np.zeros(2, [("a", "i4"), ("b", "O")]),
    np.zeros(2, {"names": ["a", "b"], "formats": ["i4", "i4"], "offsets": [0, 0]}),
    np.ma.array([1, 2], mask=[0, 1]),
    np.datetime64("2020"),
    np.longdouble(1),
    np.complex64(1),
    nested(30, {}),
    Fickle(bad=0),
    Login("\ud800", b"x"),
    range(3),
]
KEYS = st.sampled_from([*ODD_KEYS, "$float", "$dict", "\ud800", "token", None, float("nan"), (1, "a")]) | st.text()
VALUES = st.recursive(
    st.sampled_from(ODD_VALUES) | KEYS | st.floats() | st.binary(),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.tuples(inner)
        | st.sets(KEYS, max_size=2)
        | st.dictionaries(KEYS, inner, max_size=2)
        | st.builds(SimpleNamespace, a=inner)
    ),
    max_leaves=5,
)


@pytest.mark.filterwarnings("ignore::rollbook.RollbookWarning")
@settings(max_examples=60)
@given(st.dictionaries(KEYS, VALUES, max_size=3))
def test_the_store_accepts_whatever_init_accepts(config):
    accepted = check_settings("p", None, None, None, config, None, None, None, None, False)
    batches.check_writer(describe_writer(accepted, "w", "", 0))
