"""Run all clients in this process."""

from collections.abc import Callable

from mpiunlearn.client.host import Abandoned, Orders
from mpiunlearn.client.local_host import LocalHost
from mpiunlearn.client.recorder import Recorder
from mpiunlearn.client.resuming import clients_from
from mpiunlearn.experiment.experiment import Experiment
from mpiunlearn.launch.cluster.slurm import requeue_if_preempted
from mpiunlearn.launch.ranks.rank import describe_failure
from mpiunlearn.learning.device import choose_device, set_up
from mpiunlearn.store.control import Control
from mpiunlearn.store.folder import RunFolder
from mpiunlearn.store.records import Status
from mpiunlearn.store.status import read_status


def run_in_process(experiment: Experiment, folder: RunFolder, show: Callable[[Status], None]) -> None:
    config, control = experiment.config, Control(folder)
    device = choose_device(config.device, 0)
    set_up(device, config.threads or 1)

    def look_up(host: LocalHost) -> None:
        host.obey(Orders.read(control))
        show(read_status(folder))

    def show_features() -> None:
        if control.is_abandoned():
            raise Abandoned
        show(read_status(folder))

    try:
        clients = clients_from(folder, experiment, range(experiment.clients), device, show_features)
        recorder = Recorder(experiment, folder, clients)
    except Abandoned:
        return
    host = LocalHost(clients, recorder, look_up=look_up)
    try:
        with control.showing_life(recorder.record_files):
            host.run()
    except Abandoned:
        pass
    except Exception as error:
        control.report_error(describe_failure(host.current.id if host.current else 0, error))
    requeue_if_preempted(folder)
