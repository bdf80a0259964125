import json
import subprocess
import sys

import pytest

from examples import contract_network

NETWORK = {
    "dtype": "float64",
    "inputs": [[0, 1], [1, 2], [2, 0]],
    "output": [],
    "extents": [2, 3, 4],
}


def run_example(*arguments):
    command = [sys.executable, contract_network.__file__, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_drawn_circuit_agrees_with_numpy():
    done = run_example("--jnp-limit", 0)
    assert done.returncode == 0, done.stderr
    assert done.stdout.split()[-1] == "agrees"


@pytest.mark.slow
def test_a_file_gets_the_same_value_from_both_einsums(tmp_path):
    file = tmp_path / "network.json"
    file.write_text(json.dumps({**NETWORK, "path": [[1, 2], [0, 1]]}), "utf-8-sig")
    lines = dict(line.split(maxsplit=1) for line in run_example(file).stdout.splitlines())
    assert lines["tj.einsum"].split()[0] == lines["jnp.einsum"].split()[0]
    assert "left out: not done" in run_example(file, "--jnp-limit", 0.001).stdout


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("dtype", "float16"),
        ("dtype", None),
        ("extents", [2, -3, 4]),
        ("extents", [2, 2.5, 4]),
        ("inputs", []),
        ("inputs", [[0, 3]]),
        ("inputs", ["ab"]),
        ("output", [0, 0]),
        ("output", [7]),
        ("path", [[0, 1]]),
        ("path", [[0, 1], [1, 2]]),
        ("path", "greedy"),
    ],
)
def test_a_malformed_field_is_named(tmp_path, field, value):
    file = tmp_path / "network.json"
    file.write_text(json.dumps({**NETWORK, field: value}))
    with pytest.raises(ValueError, match=f"^field '{field}' must be"):
        contract_network.load_network(file)


def loaded(tmp_path, text):
    (file := tmp_path / "network.json").write_text(text)
    return contract_network.load_network(file)


def test_whole_numbers_may_be_written_as_floats(tmp_path):
    fields = {**NETWORK, "output": [1], "path": [[1, 2], [0, 1]]}
    network = loaded(tmp_path, json.dumps(json.loads(json.dumps(fields), parse_int=float)))
    assert repr(network) == repr(contract_network.Network(**fields | {"path": [(1, 2), (0, 1)]}))


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ('"paths": [[0, 1], [0, 1]]', "field 'paths' is unknown; did you mean 'path'"),
        ('"Output": [0]', "field 'Output' is unknown; did you mean 'output'"),
        ('"extents": [5, 5, 5]', "field 'extents' is given twice"),
    ],
)
def test_a_misspelt_or_repeated_key_is_named(tmp_path, entry, message):
    with pytest.raises(ValueError, match=message):
        loaded(tmp_path, json.dumps(NETWORK).replace("{", "{" + entry + ","))


def test_other_keys_are_ignored_aloud(tmp_path, capsys):
    notes = {"name": "ring", "source": "drawn", "order": [0, 1]}
    assert loaded(tmp_path, json.dumps(NETWORK | notes)) == contract_network.Network(**NETWORK)
    (line,) = capsys.readouterr().err.splitlines()
    assert "field 'order' is ignored" in line


def test_a_malformed_file_gets_one_line(tmp_path):
    file = tmp_path / "network.json"
    file.write_text(json.dumps({"dtype": "float32"}))
    done = run_example(file)
    assert done.returncode == 1
    assert done.stderr.splitlines() == [
        f"{file}: field 'extents' is missing; it must be a list of non-negative integers"
    ]
