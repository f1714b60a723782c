"""The sender role: reports and, on separate threads, the images of watched directories."""

import threading

from ophtha_daemon.core.settings import Peer, WebDestination
from ophtha_daemon.delivery.image_sender import ImageSender
from ophtha_daemon.delivery.sender import Sender
from ophtha_daemon.store.home import Home


class SenderRole:
    def __init__(self, home: Home) -> None:
        destinations: list[Peer | WebDestination] = [*home.settings.peers, *home.settings.dicomweb]
        self._report_sender = Sender(home)
        self._image_senders = [ImageSender(home, destination) for destination in destinations]

    def run(self, stop: threading.Event) -> None:
        threads = [threading.Thread(target=sender.run, args=(stop,)) for sender in self._image_senders]
        for thread in threads:
            thread.start()
        self._report_sender.run(stop)
        for thread in threads:
            thread.join()
