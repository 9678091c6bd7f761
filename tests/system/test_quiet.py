import psutil

from tests.sweeps.test_faults import wait_for
from workbench.device.system.worker import Worker, cores_to_myself


def with_the_cores():
    with cores_to_myself():
        yield "alone"
    yield "shared"


def test_a_child_that_times_has_its_siblings_suspended_and_then_resumed():
    with Worker() as timing, Worker() as exporting:
        sibling = psutil.Process(exporting.pid)
        for state in timing.stream(with_the_cores):
            wait_for(lambda: (sibling.status() == psutil.STATUS_STOPPED) == (state == "alone"), 5)  # noqa: B023
        assert exporting.call(abs, -1) == 1
