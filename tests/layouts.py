"""Check that the codec which a `Layout` derives does what construct does with its declaration."""

import attrs
from hypothesis import strategies as st


def layouts_and_bytes(*layouts):
    """A strategy for the arguments of `check_layout`."""
    return st.sampled_from(layouts).flatmap(
        lambda layout: st.tuples(
            st.just(layout), st.binary(min_size=layout.size, max_size=layout.size)
        )
    )


def check_layout(layout, data):
    """`data` is any bytes of the layout's size."""
    parsed = layout.declaration.parse(data)
    declared = {}
    for name, value in parsed.items():
        declared.update(value if name.startswith("bits_") else {name: value})
    declared.pop("_io")

    record = layout.decode(data)
    assert attrs.asdict(record, recurse=False) == declared
    assert layout.encode(record) == layout.declaration.build(parsed)
    assert layout.decode(b"\xff" * 3 + data, 3) == record
