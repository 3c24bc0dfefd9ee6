"""Requests, loss, duplicates, delays, overload and every event, mixed at random over four hosts.

$IBACM_EXAMPLES runs more examples, from a fresh seed.
"""

import os
from random import Random

import pytest
from hypothesis import HealthCheck, settings

from tests.simulated.state_machine import (
    BESIDES,
    BY_RELOAD,
    BY_RESTART,
    CHOICES,
    MOVES,
    Fabric,
    replay,
)
from tests.simulated.world import HOSTS, PATH_FORMS

EXAMPLES = os.environ.get("IBACM_EXAMPLES")
TestFabric = Fabric.TestCase
TestFabric.settings = settings(
    max_examples=int(EXAMPLES or 12),
    stateful_step_count=30,
    derandomize=not EXAMPLES,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

MOVE = "names_in_use_move_and_the_sm_restarts"
PEERS_MOVE = "peers_move_and_the_sm_restarts"
TABLES = {"route_prefetch": "yes", "prefetch_spread": 100}
ROAMING_NAME = "request_roaming_names", 3
# Options and steps that have once led to a wrong path, or left a client waiting.
KNOWN_RUNS = {
    "a check is shed unsent": ({}, [(MOVE, (2, 1, 3), True)]),
    "checks outlast the stale timer": (
        {"serve_stale": False, "roaming_names": 40},
        [(MOVE, (2, 1, 3), False)],
    ),
    "another peer has the LID": ({}, [("lids_swap_and_the_sm_stops", (0, 1, 2), "name")]),
    "a route file on two partitions": ({"has_route_file": True}, []),
    "names move in a restart": ({"announce": True}, [("names_move_in_a_restart", 1)]),
    "two owners": ({"announce": True}, [("two_hosts_claim_a_name", (0, 1, 2), 7)]),
    "the SA denies a cached path": ({}, [("verify_with_the_sa", (0, 1, 2), False)]),
    "a response waits for the SA while its name leaves": (
        {},
        [
            ("flush", 2, "roaming0"),
            ("flush", 0, "host3"),
            ("sm", "stops"),
            (MOVE, (2, 1, 3), False),
        ],
    ),
    "a short queue waits for a slow SA": (
        {},
        [("packet_faults", 0, 0, 2.5), ("request_absent_ports", 0), ("wait", 61)],
    ),
    "lookups fill the cache": (
        {"has_hosts_file": True, "has_small_limits": True},
        [("request_absent_ports", 0)],
    ),
    "the SA refuses a LID with another port's GID": (
        {},
        [(PEERS_MOVE, (1, 2, 0, 3), "one takes the other's LID", "gid and old lid", 7, [])],
    ),
    "acme -v finds a wrong route outside the sample": (
        TABLES,
        [(PEERS_MOVE, (1, 2, 0, 3), "both get new LIDs", "gid", 0.3, ["acme -v"])],
    ),
    "the table queries fail": (
        TABLES,
        [("tables", False), (PEERS_MOVE, (1, 2, 0, 3), "swap", "gid", 130, [])],
    ),
    **{
        f"a route file is older than the event, at a {how}": (
            {"has_route_file": True},
            [("route_files_are_rewritten",), (PEERS_MOVE, (1, 2, 0, 3), "swap", "gid", 7, [how])],
        )
        for how in ("reload", "restart")
    },
    **{
        f"a {how} sets route_timeout 0": (
            TABLES,
            [
                (how, 0, {"route_timeout": 0}),
                (PEERS_MOVE, (1, 2, 0, 3), "swap", "gid", 7, []),
            ],
        )
        for how in ("reload", "restart")
    },
    "a restart sets addr_prot none, and the name moves to where the hosts file has it": (
        {"listed_roamer": 1, "announce": True},
        [("restart", 3, {"addr_prot": "none"}), ("names_move", 1, False), ROAMING_NAME],
    ),
    "a host that a peer has confirmed is still listed a day after addr_prot none": (
        {"has_hosts_file": True, "announce": True, "listed_roamer": 0},
        [("restart", 3, {"addr_prot": "none"}), ("wait", 90_000)],
    ),
    **{
        f"a refuted line expires before a {how}": (
            {"listed_roamer": 1, "announce": True},
            [("wait", 90_000), (how, 3, {}), ROAMING_NAME],
        )
        for how in ("reload", "restart")
    },
    "a restart follows a failed fetch": (
        TABLES,
        [(PEERS_MOVE, (1, 2, 0, 3), "swap", "gid", 130, ["tables fail", "restart"])],
    ),
    "a refuted line outlives the endpoint": (
        {"listed_roamer": 1, "announce": True},
        [("cable", 3), ("cable", 3), ("wait", 7), ROAMING_NAME],
    ),
    **{
        f"{by} finds a new QoS policy": (TABLES, [("a_new_qos_policy_is_found", (0, 1, 2), by)])
        for by in ("acme -v", "an audit")
    },
    "the kernel asks for a route outside the sample": (
        TABLES,
        [(PEERS_MOVE, (1, 2, 0, 3), "swap", "gid", 0.3, ["the kernel asks"])],
    ),
    "the kernel asks while the SA is silent": (
        {},
        [
            ("move_two", 1, 2, "swap"),
            ("sm", "stops"),
            ("bare_event", 0, 1),
            ("the_kernel_requests_each_peer", 0, "gid"),
            ("wait", 7),
        ],
    ),
}


@pytest.mark.parametrize("name", KNOWN_RUNS)
def test_a_known_run(name):
    replay(*KNOWN_RUNS[name])


def short_run(random):
    """Options, and one step in which peers move."""
    options = {name: random.choice(CHOICES[name]) for name in random.sample(list(CHOICES), 6)}
    options |= random.choice([TABLES, TABLES, {"has_route_file": True}, {}])
    names = random.sample(BY_RELOAD + BY_RESTART, 2)
    arguments = (
        tuple(random.sample(range(HOSTS), HOSTS)),
        random.choice(MOVES),
        random.choice(["gid", "gid", "gid and old lid", random.choice(PATH_FORMS)]),
        random.choice([0.3, 130]),
        [each for each in BESIDES if random.random() < 0.3],
        {name: random.choice(CHOICES[name]) for name in names},
    )
    return options, [(PEERS_MOVE, *arguments)]


def test_peers_move_under_any_options():
    """In a long run, a fault of the SA excuses most stale answers. Here none does.

    Hypothesis varies its earlier examples, and so would take far longer to reach these.
    """
    random = Random(None if EXAMPLES else 0)
    for _ in range(int(EXAMPLES or 20)):
        run = short_run(random)
        try:
            replay(*run)
        except Exception as error:
            raise AssertionError(f"replay(*{run})") from error
