import pytest

from conformae_jax.errors import InputError, render_flags


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Set `encoding`.", "Set --encoding."),
        ("`columns=a,b,c` or `split_seed=-1`", "--columns=a,b,c or --split_seed=-1"),
        ("`header=True` or `header=False`", "--header or --noheader"),
        ("Run `conformae inspect` on a `Graph`.", "Run `conformae inspect` on a `Graph`."),
    ],
)
def test_parameters_are_rendered_as_flags(message, expected):
    assert render_flags(message) == expected


def test_an_input_error_lists_each_parameter_once():
    error = InputError("Set `header=True` (and `columns`), or `header=False`.")
    assert error.parameters == ("header", "columns")
    assert InputError("The file is empty.").parameters == ()
