"""`embersync.hash_ids`."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from safetensors.numpy import load_file
from subprocesses import COMMAND, run_command

import embersync
from embersync import hash_ids

TOKENS = ["Private", "", "né 😀", " 7.0 ", "007", "x" * 300]


def test_values_match_the_xxh3_reference_implementation():
    assert hash_ids(["Private"]).view(np.uint64) == [0xACAD_92D2_CED6_F570]
    assert hash_ids([""], field=38).view(np.uint64) == [0x0A5F_4200_3776_4907]


def test_ids_are_those_of_train(tmp_path):
    (tmp_path / "rows.csv").write_text(
        "".join(f"{row % 2},a,{token}\n" for row, token in enumerate(TOKENS * 3)), "utf-8"
    )
    run_command(*COMMAND, "train", "rows.csv", "--epochs", 1, "--holdout", 0, "--checkpoint", "run", cwd=tmp_path)
    run_command(*COMMAND, "export", "run", "model.safetensors", cwd=tmp_path)
    trained_ids = load_file(tmp_path / "model.safetensors")["linear.ids"]
    assert set(trained_ids) == {*hash_ids(["a"]), *hash_ids(TOKENS, field=1)}


@pytest.mark.parametrize(
    "convert",
    [
        tuple,
        lambda tokens: [token.encode() for token in tokens],
        np.array,
        lambda tokens: np.array(tokens, ">U300"),
        lambda tokens: np.repeat(tokens, 2)[::2],
        lambda tokens: np.strings.encode(tokens, "utf-8"),
        lambda tokens: np.array(tokens, np.dtypes.StringDType()),
        lambda tokens: pa.array(["sliced", *tokens])[1:],
        lambda tokens: pa.array(["sliced", *(token or None for token in tokens)], pa.large_string())[1:],
        lambda tokens: pa.array(tokens, pa.string_view()),
        lambda tokens: pa.array(tokens).dictionary_encode(),
        lambda tokens: pa.chunked_array([tokens[:2], [], tokens[2:]]),
        lambda tokens: pd.Series([token or None for token in tokens]),
        lambda tokens: pd.Series(tokens, dtype="category"),
    ],
)
def test_every_container_gives_the_same_ids(convert):
    ids = hash_ids(convert(TOKENS), 5)
    assert ids.dtype == np.int64 and ids.tolist() == hash_ids(TOKENS, 5).tolist()


def test_numbers_have_the_ids_of_their_text():
    long_id = 2**62 + 1
    for values, tokens in [
        ([7, 7.0, np.int8(-7), 0.5, None, np.nan], ["7", "7", "-7", "0.5", "", ""]),
        (np.int16([7, -7]), ["7", "-7"]),
        (np.uint64([2**64 - 1]), [str(2**64 - 1)]),
        (np.float32([7, 0.1, np.nan, 12_345_678]), ["7", "0.1", "", "12345678"]),
        (pa.array([long_id, None]), [str(long_id), ""]),
        (pa.array([7.0, None]), ["7", ""]),
        (pd.Series([long_id, None], dtype="Int64"), [str(long_id), ""]),
    ]:
        assert hash_ids(values).tolist() == hash_ids(tokens).tolist()


def test_shape_is_preserved():
    matrix = np.array(TOKENS).reshape(2, 3)
    assert hash_ids(matrix.T).tolist() == hash_ids(matrix.T.tolist()).tolist() == hash_ids(matrix).T.tolist()
    assert hash_ids("Private").shape == ()
    assert hash_ids([]).shape == hash_ids(pa.array([], pa.string())).shape == (0,)


def test_invalid_arguments_are_rejected():
    for values in ([True], [["a"], "b"], np.array([1j]), pa.array([["a"]])):
        with pytest.raises(TypeError, match="strings must be text or numbers"):
            hash_ids(values)
    with pytest.raises(embersync.InvalidError, match="U\\+D800"):
        hash_ids(np.array(["\ud800"]))
    with pytest.raises(embersync.OutOfRangeError, match="got -1"):
        hash_ids(["a"], -1)
