"""TLS between real processes, with certificates that `openssl` makes for the occasion."""

import os
import ssl
import subprocess
import urllib.request

import pytest

import rollbook
from rollbook_service import cli
from support.counting import read
from support.processes import python, rollbook_command
from support.trainers import trainer_command

TRAIN = """
    import os, sys, warnings, rollbook
    def train(run, first):
        recorder = run.recorder()
        recorder.reset(0)
        recorder.step(first, 0, 1.0, True)
    run = rollbook.init(id="a", url=sys.argv[1])
    os.chdir("/")
    if sys.argv[2] == "fork":
        warnings.filterwarnings("ignore", category=DeprecationWarning)
        if child := os.fork():
            os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    train(run, 7)
    print(run.flush(timeout=None), flush=True)  # it ends early only on a failure that is known to last
    print("flushed", file=sys.stderr, flush=True)
    run.finish()
"""


@pytest.fixture(scope="module")
def pem(require_program, tmp_path_factory):
    """A folder with an authority, a server's certificate for 127.0.0.1 from it, and their keys."""
    folder, openssl = tmp_path_factory.mktemp("pem"), require_program("openssl")
    (folder / "names").write_text("subjectAltName=IP:127.0.0.1\n")
    for line in (
        "req -x509 -newkey rsa:2048 -nodes -keyout ca.key -out ca.crt -subj /CN=authority -days 2",
        "req -newkey rsa:2048 -nodes -keyout server.key -out server.csr -subj /CN=server",
        "x509 -req -in server.csr -CA ca.crt -CAkey ca.key -set_serial 2 -extfile names -days 2 -out server.crt",
        "rsa -in server.key -aes128 -passout pass:secret -out encrypted.key",
    ):
        subprocess.run([openssl, *line.split()], cwd=folder, check=True, capture_output=True)
    (folder / "cut.crt").write_bytes((folder / "server.crt").read_bytes()[:300])
    return folder


@pytest.fixture
def secure(serve, pem, monkeypatch):
    for name in ("GRPC_VERBOSITY", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"):
        monkeypatch.delenv(name, raising=False)
    return serve("--tls-cert", pem / "server.crt", "--tls-key", pem / "server.key", "--token", "sesame")


@pytest.mark.parametrize(
    ("variable", "process"), [("ROLLBOOK_CA_CERT", "own"), ("ROLLBOOK_CA_CERT", "fork"), ("SSL_CERT_FILE", "own")]
)
def test_a_run_travels_over_tls(secure, pem, store, monkeypatch, variable, process):
    assert secure.url.startswith("grpcs://")
    monkeypatch.setenv(variable, os.path.relpath(pem / "ca.crt") if process == "fork" else str(pem / "ca.crt"))
    monkeypatch.setenv("ROLLBOOK_TOKEN", "sesame")
    done = python(TRAIN, secure.url, process)
    said = [line for line in done.stderr.splitlines() if "fork_posix" not in line]  # gRPC may note a fork
    assert (done.stdout, said) == ("True\n", ["flushed"])
    assert read(rollbook.open(store).run("a")) == [7]
    assert rollbook_command("verify", "--url", secure.url).stdout == "Checked 1 run: all is whole\n"


def test_the_http_port_speaks_tls_too(secure, pem):
    https = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=pem / "ca.crt"))
    with urllib.request.build_opener(urllib.request.ProxyHandler({}), https).open(
        f"{secure.http_url}/readyz"
    ) as answer:
        assert (answer.url[:8], answer.read()) == ("https://", b"ready\n")


@pytest.mark.parametrize(
    ("cause", "process"),
    [
        ("it speaks TLS", "own"),
        ("it speaks TLS", "fork"),
        ("does not speak TLS", "own"),
        ("not trusted", "own"),
        ("for another name", "own"),
        ("the token is wrong", "own"),
    ],
)
def test_a_mistake_gives_one_warning_at_once_and_the_data_waits(secure, serve, pem, store, monkeypatch, cause, process):
    right = {"ROLLBOOK_CA_CERT": str(pem / "ca.crt"), "ROLLBOOK_TOKEN": "sesame"}
    url, wrong = {
        "it speaks TLS": (secure.url.replace("grpcs", "grpc"), {}),
        "does not speak TLS": (None, {}),
        "not trusted": (secure.url, {"ROLLBOOK_CA_CERT": ""}),
        "for another name": (secure.url.replace("127.0.0.1", "localhost"), {}),
        "the token is wrong": (secure.url, {"ROLLBOOK_TOKEN": "sesam"}),
    }[cause]
    url = url or serve("--journal", "other").url.replace("grpc", "grpcs")
    done = python(TRAIN, url, process, env=os.environ | right | wrong)
    assert done.stdout == "False\n"
    lines = done.stderr.partition("flushed\n")[0].splitlines()
    of_grpc = ("fork_posix", "ssl_transport_security")  # it may note a fork, and the first handshake that fails
    said = [line for line in lines if not line.startswith(" ") and not any(source in line for source in of_grpc)]
    once_for_each_process = [[True], [True, True]] if process == "fork" else [[True]]
    assert [cause in line for line in said] in once_for_each_process, done.stderr
    assert cause in rollbook_command("runs", "--url", url, env=os.environ | right | wrong).stderr
    assert rollbook_command("sync", "--url", secure.url, env=os.environ | right).returncode == 0
    assert read(rollbook.open(store).run("a")) == [7]


def test_a_failing_handshake_is_not_logged_again_and_the_run_goes_on_once_the_server_is_mended(
    serve, pem, store, monkeypatch
):
    monkeypatch.delenv("GRPC_VERBOSITY", raising=False)
    monkeypatch.setenv("ROLLBOOK_CA_CERT", str(pem / "ca.crt"))
    plain = serve()
    body = """
        run = start()
        time.sleep(6.5)  # it tries again after five seconds
        print(flush=True)
        while not run.flush():
            time.sleep(0.1)
        assert "GRPC_VERBOSITY" not in os.environ
    """
    command = trainer_command(body, plain.url.replace("grpc", "grpcs"))
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as child:
        try:
            child.stdout.readline()
            plain.stop()
            serve("--tls-cert", pem / "server.crt", "--tls-key", pem / "server.key", port=plain.port)
            errors = child.communicate(timeout=60)[1]
        finally:
            child.kill()
    assert child.returncode == 0 and errors.count("Handshake failed") <= 1, errors
    assert read(rollbook.open(store).run("r")) == list(range(10))


@pytest.mark.parametrize(
    ("cert", "key", "cause"),
    [
        ("server.crt", None, "needs both"),
        ("absent", "server.key", "No such file"),
        ("server.key", "server.crt", "holds no certificate"),
        ("server.crt", "server.crt", "holds no private key"),
        ("server.crt", "ca.key", "is not the key of"),
        ("server.crt", "encrypted.key", "is encrypted"),
        ("cut.crt", "server.key", "cannot be used"),
    ],
)
def test_bad_files_stop_the_start_with_their_cause(pem, store, cert, key, cause):
    files = ["--tls-cert", pem / cert, *(["--tls-key", pem / key] if key else [])]
    done = rollbook_command("serve", "--store", store, "--port", 0, "--http-port", 0, *files)
    assert (done.returncode, done.stderr.count("\n"), cause in done.stderr) == (1, 1, True), done.stderr
    assert not store.exists()


@pytest.mark.parametrize(("name", "cause"), [("absent", "cannot be read"), ("ca.key", "holds no certificate")])
def test_a_bad_authority_file_is_named_before_any_call(pem, monkeypatch, capsys, name, cause):
    monkeypatch.setenv("ROLLBOOK_CA_CERT", str(pem / name))
    with pytest.raises(ValueError, match=f"ROLLBOOK_CA_CERT.*{cause}"):
        rollbook.init(url="grpcs://127.0.0.1:1", mode="offline")
    assert cli.run(["sync", "--url", "grpcs://127.0.0.1:1"]) == 1
    assert cause in capsys.readouterr().err


def test_replicas_call_each_other_over_tls(serve, pem, store, tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLBOOK_TOKEN", "sesame")
    monkeypatch.setenv("ROLLBOOK_CA_CERT", str(pem / "ca.crt"))
    shared = ("--tls-cert", pem / "server.crt", "--tls-key", pem / "server.key", "--advertise", "localhost")
    refused = rollbook_command("serve", "--port", 0, "--http-port", 0, "--journal", "j", *shared)
    assert refused.returncode == 1
    assert "as localhost: its certificate is for another name; check --peer-ca and --peer-name" in refused.stderr

    a = serve(*shared, "--journal", tmp_path / "a", "--peer-name", "127.0.0.1", "--peer-ca", pem / "ca.crt")
    b = serve(*shared, "--journal", tmp_path / "b", "--peer-name", "127.0.0.1")
    with rollbook.init(id="a", mode="offline") as run:
        for step, (sender, reader) in enumerate([(a, b), (b, a)]):
            run.log({"x": 0}, step=step)
            assert run.flush()
            assert cli.run(["sync", "--url", sender.url]) == 0
            assert rollbook.open(reader.url).run("a").metrics().num_rows == step + 1
    assert not list(tmp_path.glob("b/*/*.seg"))
