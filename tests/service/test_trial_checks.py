"""The kill trial's check of health record messages rejects each incorrect history."""

import pytest

from benchmarks.trials.health_records import Message, check_history
from ophtha_daemon.core.record_results import OrderStatus

PRELIMINARY = Message("first", OrderStatus.PRELIMINARY, "1")
FINAL = Message("first", OrderStatus.FINAL, "2")
LATE = Message("second", OrderStatus.PRELIMINARY, "3")
EXPECTED = [PRELIMINARY, FINAL, LATE]


def test_repeats_under_the_same_id_are_counted():
    assert check_history(EXPECTED, [PRELIMINARY, LATE, PRELIMINARY, FINAL, FINAL]) == 2


@pytest.mark.parametrize(
    "received",
    [
        pytest.param([PRELIMINARY, LATE], id="missing message"),
        pytest.param([PRELIMINARY, FINAL], id="missing order"),
        pytest.param([*EXPECTED, LATE._replace(order_id="third")], id="unexpected order"),
        pytest.param([*EXPECTED, LATE._replace(key="4")], id="repeat under another ID"),
        pytest.param([FINAL, PRELIMINARY, LATE], id="reversed"),
        pytest.param([*EXPECTED, PRELIMINARY], id="repeat after a later message"),
    ],
)
def test_incorrect_history_is_rejected(received):
    with pytest.raises(AssertionError):
        check_history(EXPECTED, received)


def test_preliminary_result_on_a_signed_order_is_rejected_even_if_it_was_queued():
    with pytest.raises(AssertionError, match="replaced"):
        check_history([FINAL, PRELIMINARY], [FINAL, PRELIMINARY])
