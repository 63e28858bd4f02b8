"""SIGTERM: deferred while training, so that it can checkpoint, and immediate otherwise."""

import contextlib
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

EXIT_STATUS = 128 + signal.SIGTERM

_EXIT_REQUEST = b"\0"  # No signal has this number.
_writer = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")


def submit_write(write: Callable[[], None]) -> Future[None]:
    """Runs `write` in a background thread, which the command waits for even after SIGTERM."""
    return _writer.submit(write)


@contextlib.contextmanager
def defer_sigterm() -> Iterator[Callable[[], bool]]:
    """Records SIGTERM instead of exiting, and yields a function that tells whether it arrived.

    The previous handler is restored afterwards, and gets the signal unless the block raised. It is
    never replaced off the main thread, if it is `SIG_IGN`, or if Python did not install it.
    """
    previous = signal.getsignal(signal.SIGTERM)
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or previous in (None, signal.SIG_IGN):
        yield lambda: False
        return
    received: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, frame: received.append(number))
    try:
        yield lambda: bool(received)
    finally:
        signal.signal(signal.SIGTERM, previous)
    if received:
        signal.raise_signal(signal.SIGTERM)


def install_exit_handler() -> None:
    """Makes SIGTERM end this process with a message, except inside `defer_sigterm`.

    The default action prints nothing and does not apply to PID 1 of a container. A Python handler
    alone cannot run while the main thread compiles or waits for another host, so a thread exits.
    """
    # JAX's preemption service would replace the handler with one that only records the signal.
    os.environ["JAX_ENABLE_PREEMPTION_SERVICE"] = "false"
    receiver, sender = socket.socketpair()
    sender.setblocking(False)

    def request_exit(number: int, frame: object) -> None:
        sender.send(_EXIT_REQUEST)

    def wait_and_exit() -> None:
        while (message := receiver.recv(1)) != _EXIT_REQUEST:
            if message[0] == signal.SIGTERM and signal.getsignal(signal.SIGTERM) is request_exit:
                break
        try:
            print("\nStopped by SIGTERM. Run the same command to resume.", file=sys.stderr)
            _writer.shutdown()
        finally:
            os._exit(EXIT_STATUS)

    signal.signal(signal.SIGTERM, request_exit)
    signal.set_wakeup_fd(sender.fileno())
    threading.Thread(target=wait_and_exit, name="sigterm", daemon=True).start()
