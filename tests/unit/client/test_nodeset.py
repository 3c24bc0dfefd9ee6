import pytest

from ib_acme.hosts.nodeset import expand, fold


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("b,a,b", "b a b"),
        ("n[1-3,07]", "n1 n2 n3 n07"),
        ("n[9,2]", "n9 n2"),
        ("n[098-100]", "n098 n099 n100"),
        ("n[9-10]-ib", "n9-ib n10-ib"),
        ("10.0.[1-2].5", "10.0.1.5 10.0.2.5"),
        ("r[1-2]n[1-2]", "r1n1 r1n2 r2n1 r2n2"),
        ("[11-12]", "11 12"),
        ("n[1-2]:7,[::1]:6125", "n1:7 n2:7 [::1]:6125"),
        ("fe80::[2-3]01", "fe80::201 fe80::301"),
        ("a, n[1, 2]\nb,", "a n1 n2 b"),
    ],
)
def test_expansion_in_the_order_typed(text, names):
    assert expand(text) == names.split()


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "no host"),
        (",", "no host"),
        ("n[1", "brackets"),
        ("n1]", "brackets"),
        ("n[[1]]", "brackets"),
        ("n[]", "neither"),
        ("n[a-c]", "neither"),
        ("n[1-]", "neither"),
        ("n[3-1]", "backwards"),
        ("n[1-99999999999]", "more than"),
        ("n[1-9999][1-9999]", "more than"),
    ],
)
def test_bad_node_sets(text, problem):
    with pytest.raises(ValueError, match=problem):
        expand(text)


def test_folding_leaves_odd_names_alone():
    assert (
        fold(["n03", "n01", "n02", "n01", "fe80::1", "@all", "a!b"]) == "n[01-03],@all,a!b,fe80::1"
    )


def test_folding_keeps_ports():
    assert fold(["n2:7000", "n1:7000", "m:7000", "n3"]) == "n3,m:7000,n[1-2]:7000"
