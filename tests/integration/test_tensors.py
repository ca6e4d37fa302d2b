"""Torch and JAX arrays, wherever a loop may pass them, come back as NumPy."""

import numpy as np
import pytest

import rollbook
from support.exactness import assert_same, play

GRID = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture
def torch(require_module):
    return require_module("torch")


@pytest.fixture
def jnp(require_module):
    return require_module("jax.numpy")


@pytest.fixture(params=["torch", "torch with grad", "torch bfloat16", "jax", "jax bfloat16"])
def tensor(request):
    """Makes a tensor of floats that NumPy holds as float32, or of bools."""
    library = request.getfixturevalue("torch" if "torch" in request.param else "jnp")

    def make(values):
        array = np.array(values)
        if array.dtype == bool:
            return library.asarray(array)
        made = library.asarray(array, dtype=library.bfloat16 if "bfloat16" in request.param else library.float32)
        return made.requires_grad_() * 1 if "grad" in request.param else made

    return make


def recorded(store, loop):
    with rollbook.init(url=store, strict=True) as run:
        loop(run)
    return rollbook.open(store).run(run.id)


def assert_kept(store, pairs):
    given, expected = map(list, zip(*pairs, strict=True))
    rollout = recorded(store, lambda run: play(run, given, given)).rollout(0)
    assert_same(rollout.values("obs"), expected)
    assert_same(rollout.values("action"), expected)


def test_torch_tensors_keep_their_dtype_and_shape(store, torch):
    pairs = [
        (torch.tensor(GRID).T, GRID.T),
        (torch.tensor(GRID)[:, ::2], GRID[:, ::2]),
        (torch.tensor(3), 3),
        (torch.tensor(0.5, dtype=torch.float16), np.float16(0.5)),
        (torch.tensor([True]), np.array([True])),
        (torch.tensor([0.5]).to(torch.float8_e4m3fn), np.array([0.5], np.float32)),
        (torch.tensor([1j]).conj(), np.array([complex(0, -1)], np.complex64)),
        (torch.nn.Parameter(torch.tensor(GRID)), GRID),
        ({"image": torch.ones(2, dtype=torch.uint8)}, {"image": np.ones(2, np.uint8)}),
    ]
    assert_kept(store, pairs)


def test_jax_arrays_keep_their_dtype_and_shape(store, jnp):
    pairs = [
        (jnp.asarray(GRID).T, GRID.T),
        (jnp.asarray(3), np.int32(3)),
        ((jnp.ones(2, jnp.uint8), jnp.asarray(True)), (np.ones(2, np.uint8), True)),
        (np.asarray(jnp.asarray(GRID, jnp.bfloat16)), GRID),
        (np.asarray(jnp.asarray(GRID, jnp.float8_e5m2)), GRID),
    ]
    assert_kept(store, pairs)


def test_a_tensor_is_copied_at_the_call(store, torch):
    def loop(run):
        shared, recorder = torch.zeros(2), run.recorder()
        recorder.reset(shared)
        for t in range(2):
            recorder.step(shared.add_(1), shared, shared[0], t == 1, False, {"it": shared})
        shared.add_(100)

    rollout = recorded(store, loop).rollout(0)
    assert [obs[0] for obs in rollout.values("obs")] == [0, 1]
    assert [info["it"][0] for info in rollout.values("info")] == rollout.values("reward") == [1, 2]


def assert_one_step(rollout, agent=None):
    found = rollout.arrays(agent)
    assert_same([found["obs"], found["next_obs"], found["action"]], [GRID[:1], GRID[1:], np.array([2], np.float32)])
    assert [found[name].tolist() for name in ("reward", "terminated", "truncated")] == [[0.5], [True], [False]]
    assert_same(rollout.values("info", agent), [{"value": np.float32(4)}])


def test_a_single_recorder_takes_tensors_everywhere(store, tensor):
    def loop(run):
        recorder = run.recorder()
        recorder.reset(tensor(GRID[0]))
        recorder.step(tensor(2), tensor(GRID[1]), tensor(0.5), tensor(True), tensor(False), {"value": tensor(4)})

    assert_one_step(recorded(store, loop).rollout(0))


def test_an_agent_recorder_takes_tensors_everywhere(store, tensor):
    def loop(run):
        recorder = run.agent_recorder()
        recorder.reset({"a": tensor(GRID[0])})
        values = tensor(2), tensor(GRID[1]), tensor(0.5), tensor(True), tensor(False), {"value": tensor(4)}
        recorder.step(*({"a": value} for value in values))

    assert_one_step(recorded(store, loop).rollout(0), "a")


def test_a_vector_recorder_takes_tensors_everywhere(store, tensor):
    def lanes(value):
        return tensor([value, value])

    def loop(run):
        recorder = run.vector_recorder(2)
        recorder.reset(lanes(GRID[0]))
        info = {"value": lanes(4), "_value": lanes(True)}
        recorder.step(lanes(2), lanes(GRID[0]), lanes(0.5), lanes(True), lanes(False), info, final_obs=lanes(GRID[1]))

    assert_one_step(recorded(store, loop).rollout(1))


def test_metrics_and_q_tables_may_be_tensors(store, tensor):
    def loop(run):
        run.log({"loss": tensor(0.25)})
        run.save_qtable(tensor(GRID).T, agent="array")
        run.save_qtable({"state": tensor(GRID[1])}, agent="mapping")

    stored = recorded(store, loop)
    assert stored.metrics(name="loss")["value"].to_pylist() == [0.25]
    assert_same(stored.qtable("array").table, GRID.T)
    assert_same(stored.qtable("mapping").table, {"state": GRID[1]})


def test_a_tensor_without_data_costs_one_warning_and_not_the_row(store, torch):
    with pytest.warns(rollbook.RollbookWarning, match="only the repr") as caught, rollbook.init(url=store) as run:
        play(run, action=[torch.empty(2, device="meta")] * 2)
    assert len(caught) == 1
    assert rollbook.open(store).run(run.id).rollout(0).values("reward") == [1, 1]
