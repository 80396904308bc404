"""The catalog covers every registered operator, and schemas and aliases have the documented arguments."""

import inspect

import pytest
import torch

import quantops
from tests import oracle
from tests.support.calls import MUTATING, OPERATORS, RESULTS, signature
from tests.support.catalog import SAMPLES

SGLANG_SIGNATURES = ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul", "relu2", "per_token_group_quant")


def test_no_operator_is_left_out_of_the_catalog():
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("quantops::")]
    registered = {name.removeprefix("quantops::") for name in names}
    assert registered == {*OPERATORS, *(f"{name}.out" for name in OPERATORS if name not in MUTATING)}
    assert {sample.operator for sample in SAMPLES} == set(OPERATORS) == set(oracle.__all__) - {"Bounded"}


@pytest.mark.parametrize("operator", OPERATORS)
def test_schema(operator):
    packet, parameters = getattr(torch.ops.quantops, operator), signature(operator).parameters
    for overload in packet.overloads():
        op = getattr(packet, overload)
        assert torch.Tag.pt2_compliant_tag in op.tags
        arguments = [each for each in op._schema.arguments if not (each.kwarg_only and each.is_write)]
        assert [argument.name for argument in arguments] == list(parameters)
        for argument, parameter in zip(arguments, parameters.values(), strict=True):
            assert argument.kwarg_only == (parameter.kind == parameter.KEYWORD_ONLY), argument.name
            assert argument.has_default_value() == (parameter.default is not parameter.empty), argument.name
            if argument.has_default_value() and not isinstance(parameter.default, torch.dtype):
                assert argument.default_value == parameter.default, argument.name
        written = tuple(a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write)
        writes = overload == "out" or operator in MUTATING
        assert written == (RESULTS[operator] if writes else ())
        assert len(op._schema.returns) == (0 if writes else len(RESULTS[operator]))


@pytest.mark.parametrize("operator", [name for name in OPERATORS if name not in SGLANG_SIGNATURES])
def test_alias_has_the_arguments_and_defaults_of_the_schema(operator):
    def defaults(signature):
        return [(name, parameter.default) for name, parameter in signature.parameters.items()]

    assert defaults(inspect.signature(getattr(quantops, operator))) == defaults(signature(operator))


@pytest.mark.parametrize("sample", SAMPLES, ids=str)
def test_calls_by_keyword_with_defaults_left_out(device, sample):
    call, parameters = sample.call(device), signature(sample.operator).parameters
    given = {name: value for name, value in call.arguments.items() if value is not parameters[name].default}
    call.verify(getattr(quantops, sample.operator)(**given))
    if sample.operator not in MUTATING:
        call.verify(call.packet(**given))
