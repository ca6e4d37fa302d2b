"""The configs of the real libraries."""

import dataclasses
from pathlib import Path

import pytest

from support.configs import stored_config
from support.processes import python


@pytest.fixture
def omega(require_module):
    return require_module("omegaconf").OmegaConf


def test_omegaconf_loses_only_the_entries_that_have_no_value(url, omega):
    config = omega.create(
        {
            "lr": 0.1,
            "ckpt": "???",
            "net": {"widths": [64, 64], "load": "???", "rate": "${lr}", "broken": "${nowhere}"},
            "stages": [{"n": 1}, "???", "${net.widths}"],
            "a": "${b}",
            "b": "${a}",
            "out": Path("/data"),
        }
    )
    kept, dropped, (warning,) = stored_config(url, config)
    assert kept == {
        "lr": 0.1,
        "ckpt": None,
        "net": {"widths": [64, 64], "load": None, "rate": 0.1, "broken": None},
        "stages": [{"n": 1}, None, [64, 64]],
        "a": None,
        "b": None,
        "out": "/data",
    }
    assert dropped == {"config values": 6}
    assert "'ckpt' (MissingMandatoryValue" in warning


def test_a_structured_omegaconf_inside_a_dict(store, omega):
    @dataclasses.dataclass
    class Optimizer:
        lr: float = 0.1
        name: str = "???"

    kept, dropped, _ = stored_config(store, {"optimizer": omega.structured(Optimizer), "sizes": omega.create([1, [2]])})
    assert (kept, dropped) == ({"optimizer": {"lr": 0.1, "name": None}, "sizes": [1, [2]]}, {"config values": 1})


def test_a_secret_that_an_interpolation_brings_is_masked_under_any_key(store, omega, monkeypatch):
    for name, value in {"HF_TOKEN": "abc", "DB_PASSWORD": "1234", "DATA": "/data"}.items():
        monkeypatch.setenv(name, value)
    secret = {
        "again": "${hub}",
        "hub": "${oc.env:HF_TOKEN}",
        "listed": ["run ${oc.env:HF_TOKEN} now"],
        "pin": "${oc.decode:${oc.env:DB_PASSWORD}}",
        "fallback": "${oc.env:NO_SUCH_API_KEY,xyz}",
        "db": {"password": "pw"},
        "login": "me/${db.password}",
    }
    ordinary = {"data": "${oc.env:DATA}/abcd", "eos_token": "END", "stop": "${eos_token}"}
    kept, dropped, (_,) = stored_config(store, omega.create(secret | ordinary))
    assert kept == dict.fromkeys(("again", "hub", "pin", "fallback"), "***") | {
        "listed": ["run *** now"],
        "db": {"password": "***"},
        "login": "me/***",
        "data": "/data/abcd",
        "eos_token": "END",
        "stop": "END",
    }
    assert not dropped


def test_pydantic(store, require_module):
    pydantic = require_module("pydantic")

    class Net(pydantic.BaseModel):
        widths: pydantic.RootModel[list[int]]

    class Config(pydantic.BaseModel, extra="allow"):
        nets: list[Net]
        out: Path
        login: pydantic.SecretStr
        db: pydantic.PostgresDsn
        scratch: int = pydantic.Field(0, exclude=True)

        @pydantic.computed_field
        def depth(self) -> int:
            return len(self.nets)

        @pydantic.computed_field
        def broken(self) -> int:
            raise RuntimeError

    config = Config(nets=[{"widths": [64]}], out="/data", login="x", db="postgres://me:x@host/db", copy=2)
    kept, dropped, warnings = stored_config(store, config)
    assert kept == {
        "nets": [{"widths": [64]}],
        "out": "/data",
        "login": "***",
        "db": "postgres://me:***@host/db",
        "copy": 2,
        "depth": 1,
        "broken": None,
    }
    assert (dropped, len(warnings)) == ({"config values": 1}, 2)


def test_pydantic_1(store, require_module):
    model = require_module("pydantic.v1").create_model("Config", lr=(float, 0.1))
    assert stored_config(store, {"in": model()}) == ({"in": {"lr": 0.1}}, {}, [])


def test_absl_flags_with_ml_collections_and_attrs_inside(store, require_module):
    flags, collections, attrs = map(require_module, ("absl.flags", "ml_collections", "attrs"))
    values = flags.FlagValues()
    seed = flags.DEFINE_integer("seed", 0, "", flag_values=values)
    flags.DEFINE_list("tags", "a,b", "", flag_values=values)
    values(["train", "--seed=3"])
    assert stored_config(store, values) == ({"seed": 3, "tags": ["a", "b"]}, {}, [])

    rate = collections.FieldReference(0.5)
    unset = collections.config_dict.required_placeholder(int)
    config = collections.ConfigDict({"lr": rate, "optim": {"lr": rate * 2}, "bad": unset, "flags": values})
    config.frozen = collections.FrozenConfigDict({"sizes": [1, 2]})
    config.more = [attrs.make_class("Net", ["width"], slots=True)(64), seed, rate]
    kept, dropped, _ = stored_config(store, config)
    assert kept == {
        "lr": 0.5,
        "optim": {"lr": 1.0},
        "bad": None,
        "flags": {"seed": 3, "tags": ["a", "b"]},
        "frozen": {"sizes": (1, 2)},
        "more": [{"width": 64}, 3, 0.5],
    }
    assert dropped == {"config values": 1}


def test_reading_a_config_imports_none_of_the_libraries():
    script = """
        import sys, types, rollbook
        rollbook.init(mode="offline", config=types.SimpleNamespace(a=[{"b": (1,)}])).finish()
        print(sorted({"omegaconf", "pydantic", "absl", "ml_collections", "attr"} & set(sys.modules)))
    """
    assert python(script).stdout == "[]\n"
