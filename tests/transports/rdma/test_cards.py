"""Set-up and errors on cards that soft-RoCE does not resemble, as fake_verbs.c imitates them.

The stand-in must be loaded before libibverbs, so each test's body runs in a process of its own.
"""

import contextlib
import ctypes
import itertools
import re
import socket
from pathlib import Path

import numpy as np
import pytest

import stepwire as sw
from stepwire._machine._checks import examine
from stepwire._machine._facts import why_no_rdma
from stepwire.testing._peers import FRAME, frame
from stepwire.testing._reference import (
    assert_rows,
    assert_same_bits,
    expected_rows,
    make_table,
    train,
)
from stepwire.transports import dial
from stepwire.wire._codes import Code, Op
from tests.support.preloading import captured_log, preloaded, preloading
from tests.support.sites import PATIENCE, in_thread, raises, unavailable, until
from tests.support.users import STRANGER, making_sockets_as, require_root
from tests.support.versions import EARLIER, JSON_OFFER, JSON_OFFER_REFUSAL, LATER_BODY, mismatch
from tests.transports.rdma.offers import OFFER, UNSET, Offer
from tests.transports.rdma.places import check_that_a_place_ends_with_its_call, waiting_pull

LISTEN = "rdma://127.0.0.1:0"
# From <infiniband/verbs.h>.
REMOTE_ACCESS_ERROR = 10
EVENT_DEVICE_FATAL, EVENT_PORT_ERR = 8, 10


@pytest.fixture(autouse=True)
def built_with_verbs():
    if why := why_no_rdma():
        unavailable(why)


def with_cards(listed):
    """Runs the test in a process that has these cards. Braces take the test's arguments."""
    return preloading(Path(__file__).with_name("fake_verbs.c"), FAKE_CARDS=listed)


def variable(name):
    return ctypes.c_int.in_dll(preloaded(), f"fake_{name}")


def of_client_and_server(name):
    """The value for each queue pair of the first connection."""
    return list((ctypes.c_int * 3).in_dll(preloaded(), f"fake_{name}"))[1:]


@contextlib.contextmanager
def connected(server_options="", client_options=""):
    server = sw.Server(LISTEN + server_options)
    with server, sw.connect(server.urls[0] + client_options, PATIENCE) as client:
        yield client


def assert_trains(client, steps=3):
    table = make_table(client)
    want = expected_rows(table, (steps,))
    train(client, 0, 1, steps)
    assert_rows(table, want)


@with_cards("roce_0")
def connect_as_another_user():
    with sw.Server(LISTEN) as guarded, sw.Server(LISTEN, insecure=True) as open_to_all:
        sw.connect(guarded.urls, PATIENCE).close()
        with making_sockets_as(STRANGER):
            with raises("unauthorized", f"as user {STRANGER}"):
                sw.connect(guarded.urls, PATIENCE)
            sw.connect(open_to_all.urls, PATIENCE).close()


def test_on_loopback_another_user_is_admitted_only_if_the_server_is_insecure():
    require_root()
    connect_as_another_user()


@pytest.mark.parametrize(
    "cards", ["roce_0", "ib_0", "grh_0", "iwarp_0,efa_0,ib_0", "dead_0,roce_0", "down_0,roce_0"]
)
@with_cards("{cards}")
def test_training_finds_the_card_that_works(cards):
    with connected() as client:
        assert_trains(client)
    assert of_client_and_server("card") == [cards.count(",")] * 2
    assert variable("strict_regions").value == 0


@pytest.mark.parametrize("devices", [("grh_0", "ib_0"), ("ib_0", "grh_0")])
@with_cards("grh_0,ib_0")
def test_both_sides_send_a_grh_if_either_needs_one(devices):
    with connected(*(f"?device={name}" for name in devices)) as client:
        assert_trains(client)


def receive_frame(file):
    length, op, status, *_ = FRAME.unpack(file.read(FRAME.size))
    return op, status, file.read(length)


def answer_to(url, offer):
    address = "127.0.0.1", int(url.rpartition(":")[2])
    with socket.create_connection(address, PATIENCE) as tcp, tcp.makefile("rb") as file:
        tcp.sendall(frame(OFFER, offer))
        return receive_frame(file)


@with_cards("grh_0")
def test_an_offer_is_laid_out_as_documented():
    with sw.Server(f"{LISTEN}?service_level=3&ring_bytes=131072") as server:
        op, status, body = answer_to(server.urls[0].partition("?")[0], Offer(lid=7).pack())
    theirs = Offer.unpack(body)
    assert (op, status, theirs.magic, theirs.version) == (OFFER, 0, b"stepwire", 6)
    assert (theirs.ring_bytes, theirs.grh, bool(theirs.lid)) == (131072, 1, True)
    assert (theirs.traffic_class, theirs.service_level) == (UNSET, 3)


@with_cards("roce_0")
def test_a_bad_offer_is_refused_with_its_fault():
    bad_fields = [("qp", 1 << 24), ("psn", 1 << 24), ("mtu", 128), ("mtu", 1000), ("grh", 2)]
    bad_fields += [("ring_bytes", 4096), ("ring_bytes", 1 << 24), ("ring_bytes", 100_000)]
    bad_fields += [("traffic_class", 256), ("service_level", 16)]
    offers = [(Offer(**{field: value}).pack(), f"`{field}`") for field, value in bad_fields]
    offers += [(Offer().pack()[:-1], "51 bytes"), (Offer().pack() + b"\0", "53 bytes")]
    with sw.Server(LISTEN) as server:
        for offer, fault in offers:
            _, status, message = answer_to(server.urls[0], offer)
            assert (status, fault in message.decode()) == (Code.BAD_FRAME, True), message


@with_cards("roce_0")
def test_an_offer_of_another_version_is_refused():
    with sw.Server(LISTEN) as server:
        for offer, version in [(JSON_OFFER, EARLIER), (LATER_BODY, "7")]:
            op, status, message = answer_to(server.urls[0], offer)
            assert (op, status) == (Op.HELLO, Code.UNSUPPORTED)
            assert mismatch(client=version) in message.decode()


@with_cards("roce_0")
def test_a_server_of_another_version_is_refused_in_the_set_up():
    answers = [(JSON_OFFER_REFUSAL, EARLIER), (frame(OFFER, LATER_BODY), "7")]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(PATIENCE)
        url = f"rdma://127.0.0.1:{listener.getsockname()[1]}"
        for connect, (answer, version) in itertools.product([sw.connect, dial], answers):
            connecting = in_thread(connect, url, PATIENCE)
            with listener.accept()[0] as tcp, tcp.makefile("rb") as file:
                assert receive_frame(file)[0] == OFFER
                tcp.sendall(answer)
                with raises("unsupported", re.escape(mismatch(server=version))):
                    connecting.result()


@pytest.mark.parametrize(("card", "refused"), [("erdma_0", True), ("narrow_0", False)])
@with_cards("{card}")
def test_the_inline_limit_is_learnt(card, refused):
    with connected() as client:
        assert_trains(client)
        table = client.table("items")
        for _ in range(2):
            before = variable("refused_posts").value
            assert [len(table.pull(range(count))) for count in range(30)] == list(range(30))
    assert variable("refused_posts").value == before
    assert bool(before) == refused


@pytest.mark.parametrize(
    ("cards", "says"),
    [
        ("iwarp_0", "iwarp_0 is iWARP.*tcp://"),
        ("efa_0", "efa_0 has no reliable connections.*tcp://"),
        ("dead_0", r"dead_0 cannot be opened or queried \(Input/output error\).*dmesg"),
        ("elsewhere_0,down_0", r"no RDMA port fits the address 127.0.0.1.*down_0 port 1 \(down\)"),
    ],
)
@with_cards("{cards}")
def test_cards_that_cannot_serve_are_refused_by_name(cards, says):
    with raises("transport_unavailable", says):
        sw.Server(LISTEN)
    with socket.create_server(("127.0.0.1", 0)) as silent, raises("transport_unavailable", says):
        sw.connect(f"rdma://127.0.0.1:{silent.getsockname()[1]}", PATIENCE)


@pytest.mark.parametrize(
    ("cards", "levels"),
    [("iwarp_0,efa_0", "problem problem"), ("iwarp_0,dead_0,roce_0", "note warning ok")],
)
@with_cards("{cards}")
def test_the_doctor_names_the_cards_that_it_passes_over(cards, levels):
    found = [each for each in examine(needs_rdma=True) if each.subject == "RDMA"]
    assert [each.level for each in found] == levels.split()
    assert [each.found.split()[0] for each in found] == cards.split(",")


@with_cards(",".join(f"ib_{number}" for number in range(8)))
def test_a_process_opens_each_card_once_and_closes_it_with_its_last_user():
    with sw.Server(LISTEN) as server:
        for _ in range(3):
            clients = [sw.connect(server.urls, PATIENCE) for _ in range(10)]
            for client in clients:
                client.close()
    assert variable("opens").value == 8
    until(lambda: variable("contexts").value == 0)


@with_cards("roce_0")
def test_a_card_without_room_for_a_context_says_so():
    variable("contexts_max").value = 0
    with raises("transport_unavailable", r"roce_0 .*\(Cannot allocate memory\).*rdma resource"):
        sw.Server(LISTEN)


@with_cards("ib_0,ib_1,ib_2")
def test_the_card_under_the_address_is_preferred():
    variable("ipoib_card").value = 1
    with connected():
        assert of_client_and_server("card") == [1, 1]


@with_cards("grh_0")
def test_each_side_takes_the_other_sides_class_and_level_unless_it_has_its_own():
    with connected("?traffic_class=106&service_level=3&pkey_index=2", "?service_level=0"):
        assert of_client_and_server("traffic_class") == [106, 106]
        assert of_client_and_server("service_level") == [0, 3]
        assert of_client_and_server("pkey_index") == [0, 2]
    with raises("transport_unavailable", "pkey_index=128 is past the last .* has 128"):
        sw.Server(f"{LISTEN}?pkey_index=128")


@with_cards("roce_0")
def test_a_failed_completion_is_logged_with_its_status_and_the_client_goes_on():
    log = captured_log()
    with connected() as client:
        variable("next_status").value = REMOTE_ACCESS_ERROR
        assert_trains(client)
    assert "status 10, 'remote access error' (vendor error 0x88)" in log.getvalue()


@with_cards("roce_0")
def test_events_are_logged_and_a_card_that_dies_is_opened_again():
    log = captured_log()
    with connected() as client:
        preloaded().fake_event(EVENT_PORT_ERR)
        until(lambda: "roce_0: port 1 is down" in log.getvalue())
        preloaded().fake_event(EVENT_DEVICE_FATAL)
        until(lambda: "roce_0 failed (local catastrophic error)" in log.getvalue())
        until(lambda: make_table(client).step == 0 and variable("opens").value == 2)
        assert_trains(client)
        until(lambda: variable("contexts").value == 1)
    assert variable("unacknowledged").value == 0


@with_cards("roce_0")
def test_the_card_writes_rows_to_their_arrays_and_nowhere_else():
    shapes = {"long": (3000, 101), "short": (5, 3), "last": (600, 64)}
    keys = {name: np.arange(rows) for name, (rows, _) in shapes.items()}
    placed = variable("placed_bytes")
    with connected("?ring_bytes=65536") as client:
        tables = [make_table(client, dim, name) for name, (_, dim) in shapes.items()]
        whole = client.empty(400_000)
        whole[:], out, at = 7, {}, 1
        for name, (rows, dim) in shapes.items():
            out[name] = whole[at : at + rows * dim].reshape(rows, dim)
            at += rows * dim + 1
        worth_placing = out["long"].nbytes + out["last"].nbytes

        def assert_pulled(session):
            assert variable("open_bytes").value == 0
            for name, rows in session.pull(keys).items():
                assert_same_bits(out[name], rows)
                out[name][:] = 7
            assert (whole == 7).all()

        with client.session(tables) as session:
            session.pull(keys, out)
            assert placed.value == worth_placing
            assert_pulled(session)
            # The base is placed, and its patch is not.
            ahead = session.prefetch(keys, out, ahead=1)
            session.commit({"long": ([5], np.ones((1, 101), np.float32))})
            ahead.wait()
            assert placed.value == 2 * worth_placing
            assert_pulled(session)


@with_cards("roce_0")
def test_a_place_ends_with_its_call_its_connection_or_its_client():
    open_bytes = variable("open_bytes")
    with sw.Server(LISTEN) as server:
        check_that_a_place_ends_with_its_call(server.urls, lambda: open_bytes.value)
        with waiting_pull(server.urls, "redialled") as (client, pull, rows, answer):
            variable("next_status").value = REMOTE_ACCESS_ERROR
            assert client.table("redialled").step == 0
            assert open_bytes.value == rows.nbytes
            answer()
            assert (pull.wait() == -1).all()
        with waiting_pull(server.urls, "closed") as (client, _, rows, _):
            with contextlib.suppress(KeyboardInterrupt), client:
                raise KeyboardInterrupt
            assert open_bytes.value == 0


@with_cards("roce_0")
def test_rows_that_cannot_be_pinned_are_copied_with_one_warning():
    log = captured_log()
    with connected() as client:
        table, keys = make_table(client, 200), np.arange(200)
        with table.session() as session:
            variable("cannot_pin").value = 1
            for _ in range(2):
                assert_same_bits(session.pull(keys, client.empty((200, 200))), session.pull(keys))
    assert log.getvalue().count("cannot pin 160,000 bytes for the rows of a pull") == 1
