"""What users saved with an earlier version still runs."""

import pytest
import torch

import quantops
from tests.support.asserts import assert_same_bytes, assert_same_results

from . import torchscript
from .saved import layers
from .saved.model import FOLDER, MODELS, example_inputs, exported_path, script_path

RELEASED = (FOLDER / "schemas.txt").read_text().splitlines()
# Operator, argument, released default and a later default that means the same.
SAME_DEFAULTS = {("quantops::dequantize_groups", "layout", "row", None)}


def breakages(old, new):
    """The names of what would fail, or change its meaning, in a call that was written for `old`."""

    def describe(value):
        alias = value.alias_info
        return value.name, value.kwarg_only, alias and (alias.is_write, alias.before_set)

    def keeps_type(before, after):
        return str(after.real_type) in (str(before.real_type), f"Optional[{before.real_type}]")

    def keeps_default(before, after):
        if not (before.has_default_value() and after.has_default_value()):
            return not before.has_default_value()
        defaults = before.default_value, after.default_value
        return defaults[0] == defaults[1] or (old.name, before.name, *defaults) in SAME_DEFAULTS

    def results(schema):
        return [(describe(result), str(result.real_type)) for result in schema.returns]

    found = [] if results(old) == results(new) else ["results"]
    unmatched = {argument.name: (index, argument) for index, argument in enumerate(new.arguments)}
    for position, before in enumerate(old.arguments):
        index, after = unmatched.pop(before.name, (None, None))
        is_in_place = after is not None and (before.kwarg_only or index == position)
        if not (
            is_in_place
            and describe(before) == describe(after)
            and keeps_type(before, after)
            and keeps_default(before, after)
        ):
            found.append(before.name)
    return found + [name for name, (_, added) in unmatched.items() if not added.has_default_value()]


@pytest.mark.parametrize("line", RELEASED, ids=lambda line: line.partition("(")[0])
def test_calls_of_a_released_schema_are_still_valid(line):
    old = torch._C.parse_schema(line)
    assert breakages(old, torch._C._get_schema(old.name, old.overload_name)) == []


@pytest.mark.parametrize(
    ("before", "after", "broken"),
    [
        ("Tensor x", "Tensor? x", []),
        ("int n", "int n=3", []),
        ("*, ", "*, bool added=False, ", []),
        ("*, ", "*, bool added, ", ["added"]),
        ("int n, ", "int n, int added=0, ", ["dtype", "w"]),
        ("Tensor x, int n", "int n, Tensor x", ["x", "n"]),
        ("Tensor x", "Tensor input", ["x", "input"]),
        ("Tensor x", "Tensor(b!) x", ["x"]),
        ("int n", "float n", ["n"]),
        ("ScalarType", "int", ["dtype"]),
        ("dtype=6", "dtype=15", ["dtype"]),
        ("dtype=6", "dtype", ["dtype"]),
        ("Tensor? w=None", "Tensor w=None", ["w"]),
        ("Tensor? w=None, ", "", ["w"]),
        ("Tensor? w=None, *", "*, Tensor? w=None", ["w"]),
        ("Tensor(a!)", "Tensor", ["out"]),
        ("Tensor y", "(Tensor y, Tensor z)", ["results"]),
    ],
)
def test_the_check_tells_safe_changes_from_breaking_ones(before, after, broken):
    old = "example::f(Tensor x, int n, ScalarType dtype=6, Tensor? w=None, *, Tensor(a!) out) -> Tensor y"
    assert before in old
    assert breakages(*map(torch._C.parse_schema, (old, old.replace(before, after)))) == broken


@pytest.mark.parametrize("rows", [1, 131])
@pytest.mark.parametrize("release", MODELS)
def test_saved_torchscript(device, release, rows):
    inputs = example_inputs(rows, device)
    assert_same_results(torchscript.load(script_path(release))(*inputs), MODELS[release]()(*inputs))


@pytest.mark.parametrize("release", MODELS)
def test_saved_exported_program(release):
    module = torch.export.load(exported_path(release)).module()
    for rows in (1, 131):
        assert_same_results(module(*example_inputs(rows)), MODELS[release]()(*example_inputs(rows)))


def test_every_released_operator_is_in_a_saved_program():
    code = "".join(torchscript.load(script_path(release)).code for release in MODELS)
    released = {torch._C.parse_schema(line).name.removeprefix("quantops::") for line in RELEASED}
    assert released and [name for name in released if f"quantops.{name}(" not in code] == []


@pytest.fixture(scope="module")
def saved_values():
    return torch.load(layers.VALUES)


def loaded_state(values, assign=False):
    with torch.device("meta" if assign else "cpu"):
        model = layers.quantized_model()
    model.load_state_dict(values["state"], assign=assign)
    return model


@pytest.mark.parametrize(
    "load",
    [
        loaded_state,
        lambda values: loaded_state(values, assign=True),
        lambda _: torch.load(layers.PICKLED, weights_only=False)["model"],
        lambda _: torchscript.script(torch.load(layers.PICKLED, weights_only=False)["model"]),
        lambda _: torchscript.load(layers.SCRIPTED),
        lambda _: torch.export.load(layers.EXPORTED).module(),
    ],
    ids=["state", "assigned state", "pickle", "pickle, scripted", "scripted", "exported"],
)
@torch.no_grad()
def test_saved_quantized_model(saved_values, load):
    model, x = load(saved_values), saved_values["x"]
    for key, tensor in model.state_dict().items():
        assert_same_bytes(tensor, saved_values["state"][key], key)
    assert_same_bytes(model(x), loaded_state(saved_values)(x))
    # The last bits of a sum depend on the processor that saved it.
    torch.testing.assert_close(model(x), saved_values["output"], rtol=0, atol=1e-6)


def test_saved_quantized_objects_and_layers(saved_values, device):
    with torch.serialization.safe_globals([quantops.nn.Linear, torch.nn.Sequential, set]):
        saved_layers = torch.load(layers.PICKLED, device)["layers"]
    assert all(layer.q is dict(layer.named_parameters())["q"] for layer in saved_layers)
    for weights in (
        [each.to(device) for each in saved_values["objects"]],
        [each.weight for each in saved_layers],
    ):
        assert_same_results([each.dequantize() for each in weights], saved_values["decoded"])
