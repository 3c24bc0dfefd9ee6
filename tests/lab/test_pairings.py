"""Our daemon and C's, each as the one who asks and as the one who is asked."""

import re

import attrs
import pytest

from libacm import Gid, PathRecord
from tests.lab_driver import Lab, gid_of, lid_of
from tests.lab_observe import Wire, resolve

# Those who are asked never ask, so nobody has overheard them and every lookup crosses the wire.
ASKERS = {"ours": "host1", "C": "host2"}
OWNERS = {"ours": "host3", "C": "host4"}
DEFAULT, BLUE = 0xFFFF, 0x8002
ADDRESSES = {
    DEFAULT: {"name": "host{}", "IPv4": "192.0.2.{}", "IPv6": "2001:db8::{}"},
    BLUE: {"name": "host{}-blue", "IPv4": "198.51.100.{}", "IPv6": "2001:db8:b::{}"},
}
SAQUERY_FIELDS = "dlid", "slid", "pkey", "qos_class", "sl", "tclass", "mtu", "rate", "pkt_life"


def address(host, pkey, kind):
    return ADDRESSES[pkey][kind].format(host[-1])


@pytest.fixture(
    scope="module", params=[("sa", "verbs"), ("sa", "umad"), ("acm", "verbs")], ids="-".join
)
def subnet(request):
    route_prot, transport = request.param
    with Lab("--hosts", "4", "--partition", "0x8002=host1,host2,host3,host4") as lab:
        for role in ASKERS, OWNERS:
            for daemon, host in role.items():
                blue = "".join(
                    f"{address(host, BLUE, kind)} ibsim0 1 8002\n" for kind in ADDRESSES[BLUE]
                )
                options = f"route_prot {route_prot}\n"
                if daemon == "ours":
                    lab.start_ours(host, f"{options}sa_transport {transport}\n", blue)
                else:
                    lab.start_c(host, options, blue)
        yield lab, route_prot


def saquery(lab, asker, owner, pkey):
    between = f"{gid_of(asker)}-{gid_of(owner)}"
    command = "/usr/sbin/saquery", "-p", "--sgid-to-dgid", between, "--pkey", hex(pkey)
    fields = dict(re.findall(r"(\w+)\.{2,}(\S+)", lab.run(asker, *command).stdout))
    return [fields["dgid"], fields["sgid"], *(int(fields[name], 0) for name in SAQUERY_FIELDS)]


def as_saquery_prints(path):
    return [
        *(path.dgid, path.sgid, path.dlid, path.slid, path.pkey),
        *(path.qos_class, path.sl, path.traffic_class),
        *bytes(path)[54:57],  # MTU, rate and lifetime, each with its selector
    ]


@pytest.mark.parametrize("pkey", [DEFAULT, BLUE], ids=hex)
@pytest.mark.parametrize("owner", OWNERS)
@pytest.mark.parametrize("asker", ASKERS)
def test_every_kind_of_address_resolves(subnet, asker, owner, pkey):
    lab, route_prot = subnet
    asker, owner = ASKERS[asker], OWNERS[owner]
    truth = saquery(lab, asker, owner, pkey)
    assert truth[:5] == [gid_of(owner), gid_of(asker), lid_of(owner), lid_of(asker), pkey]

    for kind in ADDRESSES[pkey]:
        wire = Wire(lab)
        path = resolve(lab, asker, address(owner, pkey, kind), address(asker, pkey, kind))
        assert wire.sent(owner, "address response")[0]["pkey"] == pkey
        if route_prot == "sa":
            assert as_saquery_prints(path) == truth
        else:
            assert as_saquery_prints(path)[:-1] == truth[:-1]  # the lifetime is the group's
            assert wire.sent(asker, "path query") == wire.sent(owner, "path query") == []

    for port in PathRecord(dlid=lid_of(owner)), PathRecord(dgid=Gid(gid_of(owner))):
        assert as_saquery_prints(resolve(lab, asker, attrs.evolve(port, pkey=pkey))) == truth


@pytest.mark.parametrize("owner", OWNERS.values())
def test_both_daemons_give_the_same_record(subnet, owner):
    lab, _ = subnet
    ours, theirs = (resolve(lab, asker, owner, asker) for asker in ASKERS.values())
    assert attrs.evolve(ours, sgid=theirs.sgid, slid=theirs.slid) == theirs
