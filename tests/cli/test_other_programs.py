"""The formats' own libraries read our files, and we read theirs."""

import subprocess
import sys
import textwrap

import numpy as np
import pytest
import safetensors.torch
import torch
from safetensors.numpy import load_file, save_file

from tests.support.exports import by_key, sample

KEYS, VALUES = sample()
HALVES = np.arange(-6, 6, dtype=np.float32).reshape(4, 3) / 8  # Exact in every width.


def elsewhere(program):
    """Runs it with `keys`, `values` and `halves`, and returns what it puts in `out`.

    Paddle and TensorFlow each bring their own protobuf and OpenMP, so each gets its own process.
    """
    np.savez("in.npz", keys=KEYS.view(np.int64), values=VALUES, halves=HALVES)
    start = "import numpy as np\nkeys, values, halves = np.load('in.npz').values()\nout = {}\n"
    whole = f"{start}{textwrap.dedent(program)}\nnp.savez('out.npz', **out)"
    result = subprocess.run([sys.executable, "-c", whole], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    with np.load("out.npz") as out:
        return dict(out)


def test_safetensors_reads_ours(stepwire):
    stepwire.fill("items", KEYS, VALUES)
    stepwire.client.table("empty", 3)
    stepwire("export", "items", "items.safetensors")
    stepwire("export", "empty", "empty.safetensors")
    tensors = load_file("items.safetensors")
    assert by_key(tensors["keys"], tensors["values"]) == by_key(KEYS, VALUES)
    assert load_file("empty.safetensors")["values"].shape == (0, 3)


@pytest.mark.parametrize("floats", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("integers", ["int32", "int64"])
def test_we_read_safetensors_of_any_width(stepwire, floats, integers):
    keys = torch.tensor([5, -1, 0, 2**31 - 1], dtype=getattr(torch, integers))
    values = torch.tensor(HALVES).to(getattr(torch, floats))
    safetensors.torch.save_file({"keys": keys, "values": values}, "file")
    stepwire("import", "items", "file")
    assert stepwire.rows("items") == by_key(keys.numpy(), HALVES)


def test_a_models_tensors_are_named_and_never_guessed(stepwire):
    tensors = {"embed.weight": HALVES, "head.weight": VALUES, "ids": KEYS, "bias": HALVES[0]}
    save_file(tensors, "model")
    assert "--values; it has 'embed.weight' (float32 [4, 3]), " in stepwire.fails(
        "import", "a", "model"
    )
    assert "  'ids' (uint64 [300])\n" in stepwire("inspect", "model")
    assert "numbered from 0" in stepwire("import", "a", "model", "--values", "embed.weight")
    assert stepwire.rows("a") == by_key(range(4), HALVES)
    head = ["model", "--values", "head.weight"]
    assert "could be in 'ids'" in stepwire.fails("import", "b", *head)
    stepwire("import", "b", *head, "--keys", "ids")
    assert stepwire.rows("b") == by_key(KEYS, VALUES)
    stepwire("import", "c", *head, "--keys", "")
    assert stepwire.rows("c") == by_key(range(300), VALUES)
    for flags, says in (
        (["--values", "nothing"], "it has no tensor 'nothing'"),
        (["--values", "bias"], "cannot be the values"),
        (["--values", "embed.weight", "--keys", "bias"], "cannot be the keys"),
        (["--values", "embed.weight", "--keys", "ids"], "300 keys, but 4 rows"),
    ):
        assert says in stepwire.fails("import", "d", "model", *flags)


@pytest.mark.heavy
@pytest.mark.timeout(600)
def test_paddle_reads_ours_and_we_read_its(stepwire):
    stepwire.fill("items", KEYS, VALUES)
    stepwire("export", "items", "ours", "--format", "selected-rows")
    out = elsewhere("""
        import paddle
        ours = paddle.load("ours")
        out.update(keys=ours.rows(), values=np.array(ours.get_tensor()), height=ours.height())
        for name, ids, rows in (
            ("theirs", keys, values),
            ("float16", [3, 1, 2, 0], halves.astype(np.float16)),
            ("float64", [3, 1, 2, 0], halves.astype(np.float64)),
        ):
            theirs = paddle.base.core.SelectedRows(list(map(int, ids)), 2**62)
            theirs.get_tensor().set(rows, paddle.CPUPlace())
            paddle.save(theirs, name, use_binary_format=True)
    """)
    assert by_key(out["keys"], out["values"]) == by_key(KEYS, VALUES)
    assert out["height"] == 2**63 - 1
    for name in ("theirs", "float16", "float64"):
        stepwire("import", name, name)
    assert stepwire.rows("theirs") == by_key(KEYS, VALUES)
    assert stepwire.rows("float16") == stepwire.rows("float64") == by_key([3, 1, 2, 0], HALVES)


@pytest.mark.heavy
@pytest.mark.timeout(600)
def test_tensorflow_reads_ours_and_we_read_its(stepwire):
    stepwire.fill("items", KEYS, VALUES)
    stepwire.client.table("empty", 3)
    stepwire("export", "items", "ours.ckpt")
    stepwire("export", "empty", "empty.ckpt")
    out = elsewhere("""
        import tensorflow as tf
        reader = tf.train.load_checkpoint("ours.ckpt")
        out.update(keys=reader.get_tensor("items-keys"), values=reader.get_tensor("items-values"))
        out["empty"] = tf.train.load_variable("empty.ckpt", "empty-values")

        def hash_table():
            zeros = np.zeros(5, np.float32)
            return tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, zeros, "items")

        table = hash_table()
        table.insert(keys, values)
        tf.train.Checkpoint(table=table, other=tf.Variable(halves)).write("table")
        widths = {n: tf.Variable(tf.cast(halves, n)) for n in ("half", "bfloat16", "double")}
        tf.train.Checkpoint(**widths).write("widths")
        # Enough names for an index of several blocks, in two data files.
        names = [f"{n:04}" + "x" * 300 for n in range(1000)]
        tf.raw_ops.SaveV2(
            prefix="a", tensor_names=names, shape_and_slices=[""] * 1000, tensors=[1] * 1000
        )
        tf.raw_ops.SaveV2(prefix="b", tensor_names=["w"], shape_and_slices=[""], tensors=[halves])
        tf.raw_ops.MergeV2Checkpoints(
            checkpoint_prefixes=["a", "b"], destination_prefix="merged", delete_old_dirs=False
        )
        tf.raw_ops.SaveV2(
            prefix="sliced", tensor_names=["w"], shape_and_slices=["8 3 0,4:-"], tensors=[halves]
        )
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            table = hash_table()
            tf.compat.v1.train.Saver().restore(session, "./ours.ckpt")
            out["restored"] = session.run(table.lookup(tf.constant(keys)))
    """)
    assert by_key(out["keys"], out["values"]) == by_key(KEYS, out["restored"])
    assert by_key(KEYS, out["restored"]) == by_key(KEYS, VALUES)
    assert out["empty"].shape == (0, 3)
    stepwire("import", "table", "table")
    assert stepwire.rows("table") == by_key(KEYS, VALUES)
    stepwire("import", "merged", "merged.index")
    for name in ("half", "bfloat16", "double"):
        stepwire("import", name, "widths", "--values", f"{name}/.ATTRIBUTES/VARIABLE_VALUE")
        assert stepwire.rows(name) == stepwire.rows("merged") == by_key(range(4), HALVES)
    assert "is saved in slices" in stepwire.fails("import", "sliced", "sliced")
