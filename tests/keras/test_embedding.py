import itertools
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import stepwire as sw
from tests.support.sites import raises

pytestmark = [pytest.mark.heavy, pytest.mark.keras]
ROWS, DIM = 30, 4
IDS = np.random.default_rng(0).integers(ROWS, size=(64, 3))
TARGETS = (IDS % 3).mean(axis=1, keepdims=True).astype(np.float32)
START = np.random.default_rng(1).normal(size=(ROWS, DIM)).astype(np.float32)


@pytest.fixture(autouse=True, scope="module")
def _frameworks():
    """Imported late, so that collecting these tests needs no TensorFlow."""
    global keras, tf, Embedding
    import keras
    import tensorflow as tf

    from stepwire.keras import Embedding


def network(embedding, dtype="int64"):
    """Uses the layer twice."""
    ids = keras.Input((3,), dtype=dtype)
    first = keras.layers.GlobalAveragePooling1D()(embedding(ids))
    second = keras.layers.Flatten()(embedding(ids))
    head = keras.layers.Dense(1, kernel_initializer=keras.initializers.Constant(0.1))
    return keras.Model(ids, head(keras.layers.Concatenate()([first, second])))


def fit(model, ids, eagerly, rate=0.05):
    model.compile(keras.optimizers.SGD(rate), "mse", run_eagerly=eagerly)
    return model.fit(tf.constant(ids), TARGETS, 16, epochs=5, shuffle=False, verbose=0).history[
        "loss"
    ]


def tape(model, ids, eagerly, rate=0.05):
    optimizer = keras.optimizers.SGD(rate)

    def step(ids, targets):
        with tf.GradientTape() as recording:
            loss = tf.reduce_mean((model(ids) - targets) ** 2)
        weights = model.trainable_weights
        optimizer.apply_gradients(zip(recording.gradient(loss, weights), weights, strict=True))
        return loss

    step = step if eagerly else tf.function(step)
    return [float(step(tf.constant(ids), TARGETS)) for _ in range(20)]


def stock_layer(**options):
    return keras.layers.Embedding(ROWS, DIM, weights=[START], **options)


def filled(client, keys=range(ROWS), optimizer=None):
    table = client.table("t", DIM, optimizer=optimizer or sw.SGD(0.05))
    table.assign(keys, START)
    return table


@pytest.mark.parametrize("eagerly", [True, False])
@pytest.mark.parametrize("train", [fit, tape])
@pytest.mark.parametrize("dtype", ["int32", "int64", "string"])
def test_it_follows_the_stock_layers_loss_curve(client, dtype, train, eagerly):
    keys = {
        "int32": -np.arange(ROWS, dtype=np.int32),
        "int64": np.arange(ROWS) + 2**62,
        "string": np.array([f"wörd {i}" for i in range(ROWS)], object),
    }[dtype]
    stock, table = stock_layer(), filled(client, keys)
    expected = train(network(stock), IDS, eagerly)
    with Embedding(table) as layer:
        losses = train(network(layer, dtype), keys[IDS], eagerly)
    np.testing.assert_allclose(losses, expected, rtol=1e-4)
    np.testing.assert_allclose(table.pull(keys), stock.get_weights()[0], atol=1e-5)
    assert expected[-1] < expected[0] / 2
    assert (table.step, len(table)) == (20, ROWS)


@pytest.mark.parametrize(
    "optimizer",
    [
        sw.SGD(0.1),
        sw.Adagrad(0.1),
        sw.RowwiseAdagrad(0.1),
        sw.Adam(0.1),
        sw.GroupAdagrad(0.1, l21=0.01),
        sw.GroupAdam(0.1, l21=0.01),
    ],
)
def test_each_step_is_one_commit_to_the_tables_own_optimizer(client, optimizer):
    table = filled(client, optimizer=optimizer)
    model, twin = network(Embedding(table)), client.table("twin", DIM, optimizer=optimizer)
    twin.assign(range(ROWS), START)
    tape(model, IDS, eagerly=False, rate=0.0)
    slope = 0.1 * (1 + 1 / 3)
    with twin.session() as session:
        for _ in range(20):
            errors = slope * session.pull(IDS).sum(axis=(1, 2)) - TARGETS[:, 0]
            grads = np.ones((*IDS.shape, DIM)) * (2 * slope * errors / len(IDS))[:, None, None]
            session.commit(IDS, grads)
    np.testing.assert_allclose(table.pull(IDS), twin.pull(IDS), atol=1e-3)


def test_masks_and_schedules_are_as_the_stock_layers(client):
    schedule = keras.optimizers.schedules.ExponentialDecay(0.1, 5, 0.5)
    layers = (
        stock_layer(mask_zero=True),
        Embedding(filled(client), mask_zero=True, learning_rate=schedule),
    )
    expected, losses = (fit(network(layer), IDS, False, schedule) for layer in layers)
    np.testing.assert_allclose(losses, expected, rtol=1e-4)
    assert layers[1].compute_mask(tf.constant(["", "a"])).numpy().tolist() == [False, True]


def test_inference_and_a_frozen_layer_change_nothing_and_wait_for_nobody(client):
    table = client.table("t", DIM)
    layer = Embedding(table, rank=0, world=2)  # Rank 1 never comes.
    model = network(layer)
    model.compile("sgd", "mse")
    np.testing.assert_allclose(model.predict(IDS, verbose=0), model(IDS), atol=1e-6)
    model.evaluate(IDS, TARGETS, verbose=0)
    np.testing.assert_array_equal(layer(IDS), table.pull(IDS, missing="initial"))
    layer.trainable = False
    fit(model, IDS, False)
    assert (len(table), table.step, table.session(world=3).step) == (0, 0, 0)


def test_ragged_and_empty_inputs(client):
    layer = Embedding(filled(client))
    assert layer(tf.ragged.constant([[1, 2], []])).to_list() == [START[1:3].tolist(), []]
    assert layer(IDS[:0]).shape == (0, 3, DIM)


@pytest.mark.parametrize("mode", [sw.Sync(), sw.Async(), sw.Geo(every=3)])
def test_two_ranks_count_every_batch_once(client, mode):
    table = client.table("t", 1, optimizer=sw.SGD(1.0), initializer=sw.Zeros())

    def rank(number):
        optimizer = keras.optimizers.SGD()
        with Embedding(table, rank=number, world=2, mode=mode) as layer:
            for _ in range(4 + 2 * number):
                with tf.GradientTape() as recording:
                    loss = -layer(np.array([7]), training=True)
                optimizer.apply(recording.gradient(loss, layer.weights), layer.weights)

    with ThreadPoolExecutor() as pool:
        list(pool.map(rank, range(2)))
    assert table.pull(7) == (10 if mode == sw.Async() else 5)


def test_closing_twice_opens_no_second_session(client):
    table = filled(client)
    other = table.session(1, 2)
    with Embedding(table, rank=0, world=2, timeout=5) as layer:
        layer.close()
        other.close()
    assert table.session(world=3).step == 0


def test_an_exception_is_not_hidden_by_a_session_that_cannot_be_opened(client):
    table = filled(client)
    with table.session(), pytest.raises(KeyError), Embedding(table, rank=0, world=2):
        raise KeyError


def test_the_order_in_which_tensorflow_gives_the_gradients_does_not_change_the_bits(client):
    digests = set()
    for name, terms in enumerate(itertools.permutations([1e8, 1, -1e8])):
        table = client.table(str(name), 1, optimizer=sw.SGD(1.0), initializer=sw.Zeros())
        with Embedding(table) as layer:
            for term in terms:
                layer._rows.record(np.array([7]), np.array([[term]], np.float32))
            layer._rows.commit()
        digests.add(table.digest())
    assert len(digests) == 1


def test_a_gradient_that_is_not_finite_changes_no_row_and_frees_the_other_ranks(client):
    table = filled(client)
    before, other = table.digest(), table.session(1, 2)
    layer = Embedding(table, rank=0, world=2)
    model = network(layer)
    model.compile("sgd", "mse")
    with pytest.raises(tf.errors.OpError, match="not_finite"), layer:
        model.fit(IDS, TARGETS * np.nan, verbose=0)
    with raises("session_failed", "rank 0"):
        other.commit([], [])
    assert table.digest() == before


def test_a_saved_model_finds_its_table_again(client, tmp_path):
    model = network(Embedding(filled(client), mask_zero=True, learning_rate=0.5, name="rows"))
    model.save(tmp_path / "model.keras")
    with pytest.raises((ValueError, TypeError), match="custom_objects"):
        keras.saving.load_model(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras", {"t": client.table("t")})
    np.testing.assert_array_equal(loaded(IDS), model(IDS))
    assert loaded.get_layer("rows").learning_rate == 0.5
    fit(loaded, IDS, False)
    assert client.table("t").step == 20


def test_mistakes_say_what_to_do(client):
    table = filled(client)
    with pytest.raises(TypeError, match=r"client\.table"):
        Embedding(100)
    with pytest.raises(TypeError, match="dtype='int64'"):
        network(Embedding(table), "float32")
    with pytest.raises(ValueError, match="bfloat16"):
        Embedding(table, dtype="mixed_float16")
    with pytest.raises(ValueError, match="use Async"):
        Embedding(table, mode=sw.HalfAsync(2))
    with pytest.raises(TypeError, match="input_dim"):
        Embedding(table, input_dim=100)
    assert Embedding(table, dtype="mixed_bfloat16")(IDS).dtype == tf.bfloat16


def test_a_sequential_model_must_not_cast_the_keys_to_floats(client):
    table = filled(client)
    layers = [Embedding(table), keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(1)]
    with pytest.raises(TypeError, match=r"keras\.Input"):
        fit(keras.Sequential(layers), IDS, False)
    losses = fit(keras.Sequential([keras.Input((3,), dtype="int64"), *layers]), IDS, False)
    assert losses[-1] < losses[0]
    assert table.step == 20


def test_the_program_in_the_docs_prints_what_it_says(capsys):
    page = (Path(__file__).parents[2] / "docs/guides/keras.md").read_text()
    program = re.search(r"```python\n(import .*?)```", page, re.DOTALL)[1]
    exec(program, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*  # (.*)", program)


@pytest.mark.parametrize("eagerly", [True, False])
def test_a_models_tables_take_each_step_together_or_not_at_all(client, eagerly):
    from stepwire.keras import session

    def two_tables(prefix):
        start = {"optimizer": sw.Adagrad(0.1), "initializer": sw.Constant(0.5)}
        layers = [Embedding(client.table(prefix + name, DIM, **start)) for name in "ab"]
        ids = keras.Input((3,), dtype="int64")
        product = layers[0](ids) * layers[1](ids + 1)
        return keras.Model(ids, keras.ops.mean(product, axis=(1, 2))[:, None]), layers

    (apart, own), (together, shared) = two_tables("own "), two_tables("shared ")
    expected = fit(apart, IDS, eagerly)
    with session(together, job="both"):
        assert fit(together, IDS, eagerly) == expected
        with raises("config_mismatch", "'shared a', 'shared b'"):
            shared[0].table.session(job="both")
    assert [layer.table.step for layer in shared] == [20, 20]
    assert [each.table.digest() for each in shared] == [each.table.digest() for each in own]
    with pytest.raises(ValueError, match="a session of its own"), session(apart):
        pass


@pytest.mark.parametrize("scaled", [{"loss_scale_factor": 8}, None])
@pytest.mark.parametrize("eagerly", [True, False])
def test_a_scaled_loss_is_refused_before_any_row_moves(client, eagerly, scaled):
    model, optimizer = (
        network(Embedding(table := filled(client))),
        keras.optimizers.SGD(**scaled or {}),
    )
    optimizer = optimizer if scaled else keras.optimizers.LossScaleOptimizer(optimizer)
    model.compile(optimizer, "mse", run_eagerly=eagerly)
    with pytest.raises(ValueError, match="the loss is scaled"):
        model.fit(IDS, TARGETS, verbose=0)
    assert table.step == 0


@pytest.mark.parametrize("eagerly", [True, False])
def test_a_gradient_that_is_taken_for_other_variables_is_not_recorded(client, eagerly):
    table = client.table("t", 1, optimizer=sw.SGD(1.0), initializer=sw.Zeros())
    layer, critic, optimizer = Embedding(table), tf.Variable(100.0), keras.optimizers.SGD(1.0)

    def both_turns():
        with tf.GradientTape(persistent=True) as recording:
            own = tf.reduce_sum(layer(tf.constant([7]), training=True))
            critics = own * critic
        recording.gradient(critics, [critic])
        optimizer.apply(recording.gradient(own, layer.weights), layer.weights)

    (both_turns if eagerly else tf.function(both_turns))()
    assert table.pull(7).item() == -1


@pytest.mark.parametrize("mode", [sw.Sync(), sw.Async()])
def test_weights_from_another_step_than_the_table_are_refused(client, mode):
    model = network(layer := Embedding(filled(client), mode=mode))
    untrained = model.get_weights()
    fit(model, IDS, eagerly=True)
    best = model.get_weights()
    fit(model, IDS, eagerly=True)
    layer.close()
    last, other = model.get_weights(), network(Embedding(client.table("t")))
    for weights in (untrained, best, best):
        model.set_weights(weights)
        with pytest.raises(RuntimeError, match=r"no rows of table 't'.*client\.save\(\)"):
            model(IDS)
    for each in (model, other):
        each.set_weights(last)
    np.testing.assert_array_equal(model(IDS), other(IDS))


@pytest.mark.parametrize("name", ["model.keras", "model.weights.h5"])
def test_a_file_loads_only_beside_its_own_rows(client, tmp_path, name):
    with Embedding(table := filled(client)) as layer:
        fit(model := network(layer), IDS, False)
    (model.save if name.endswith("keras") else model.save_weights)(tmp_path / name)
    client.save(tmp_path / "tables")
    expected, other = model(IDS), network(Embedding(table))
    table.assign([0], START[:1])
    with pytest.raises(ValueError, match="no rows of table 't'"):
        other.load_weights(tmp_path / name)
    client.load(tmp_path / "tables")
    other.load_weights(tmp_path / name)
    np.testing.assert_array_equal(other(IDS), expected)


@pytest.mark.parametrize("eagerly", [True, False])
@pytest.mark.parametrize("train", [fit, "layers alone"])
def test_layers_share_a_session_by_default_so_a_refused_step_moves_no_table(client, train, eagerly):
    tables = [client.table(name, 1, optimizer=sw.SGD(1.0), initializer=sw.Zeros()) for name in "ab"]
    layers, optimizer = [Embedding(each) for each in tables], keras.optimizers.SGD()
    ids, scale = keras.Input((3,), dtype="int64"), keras.Variable(1.0, trainable=False)
    total = layers[0](ids) + keras.layers.Lambda(lambda x: x * scale)(layers[1](ids))
    model = keras.Model(ids, keras.ops.mean(total, axis=1))

    def step():
        with tf.GradientTape() as recording:
            loss = layers[0](IDS, training=True) + layers[1](IDS, training=True) * scale
        weights = [each.weights[0] for each in layers]
        optimizer.apply(recording.gradient(loss, weights), weights)

    run = (
        partial(fit, model, IDS, eagerly)
        if train is fit
        else step
        if eagerly
        else tf.function(step)
    )
    run()
    before = [(each.step, each.digest()) for each in tables]
    scale.assign(np.inf)
    with pytest.raises((tf.errors.OpError, sw.StepwireError), match="not_finite"):
        run()
    assert [(each.step, each.digest()) for each in tables] == before
    assert before[0][0] == before[1][0] > 0
    with raises("config_mismatch", "'a', 'b'"):
        tables[0].session()


def test_an_exit_with_status_0_closes_the_session():
    with sw.connect("local://") as client:
        table = client.table("items", 1)
        other = table.session(1, 2, mode=sw.Async())
        with pytest.raises(SystemExit), Embedding(table, rank=0, world=2, mode=sw.Async()):
            raise SystemExit(0)
        assert other.submit([1], [[1.0]]).wait() == 0
