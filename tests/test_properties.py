"""Seeded random calls of every operator; `--examples` and `--examples-seed` lengthen or vary the run."""

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from tests.support import strategies
from tests.support.calls import OPERATORS
from tests.support.memory import PLACEMENTS
from tests.support.misuse import assert_out_refused, assert_refused, bad_buffers, bad_inputs

each_operator = pytest.mark.parametrize("operator", OPERATORS)


@pytest.fixture
def for_random_calls(request, device, operator):
    def run(check, share=1.0):
        @seed(request.config.getoption("--examples-seed"))
        @settings(max_examples=max(1, int(share * request.config.getoption("--examples"))))
        @given(strategies.calls(operator, device), st.data())
        def holds(call, data):
            check(call, lambda choices: data.draw(st.sampled_from(list(choices))))

        holds()

    return run


@each_operator
def test_valid_calls_match_the_oracle_and_keep_to_their_buffers(for_random_calls):
    def check(call, pick):
        call.check()
        call.check_out([call.buffers(pick([None, *PLACEMENTS]))[i] for i in range(len(call.result_names))])

    for_random_calls(check)


@each_operator
def test_invalid_calls_raise_and_write_nothing(for_random_calls):
    def check(call, pick):
        name, tensor = pick(bad_inputs(call))
        assert_refused(call, name, **{name: tensor})
        assert_out_refused(call, *pick(bad_buffers(call)))

    for_random_calls(check, share=0.25)
