"""Runs one family's cases where a kernel that crashes or hangs cannot take the program down.

A trial leaves a note before each case, so its last note is its verdict however it ends.
"""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp

from bnnjax._check import _cases
from bnnjax._core._problem import Target
from bnnjax._dispatch import _backends, _cache, _trust
from bnnjax._dispatch._trust import NO_VERDICT

# On these platforms a device belongs to one process, so a trial has to be a thread.
_EXCLUSIVE_PLATFORMS = ("tpu",)
_MODULE = "bnnjax._check._trial"  # what the trial's process runs
# A trial counts as hung after so many seconds on one case, or before its first.
_PATIENCE, _PATIENCE_TO_START = 45, 120
_UNFINISHED = "did not finish"
# Other work may have taken the memory, so this is no verdict. Only the kernel uses a TPU's VMEM.
_OUT_OF_MEMORY = re.compile(r"(?is)(?!.*vmem).*(RESOURCE_EXHAUSTED|out.of.memory|MemoryError)")
_KILLED = (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT)  # by the system or by a person


def run(kernel: str, family: str, target: Target) -> str:
    """Records the verdict, and returns it."""
    apart = _in_thread if target.platform in _EXCLUSIVE_PLATFORMS else _in_subprocess
    note, end = apart(kernel, family, target)
    is_cut_short = note == NO_VERDICT or note.startswith(_UNFINISHED)
    verdict = textwrap.shorten(f"{note}: {end}" if is_cut_short else note, 500)
    _trust.record(target, _trust.verdict_question(kernel, family), verdict)
    return verdict


def _compare(kernel: str, family: str, target: Target, note: Callable[[str], object]) -> None:
    jnp.zeros(1, device=target.device).block_until_ready()  # if this fails, no kernel is to blame
    for case in _cases.of_family(kernel, family, target):
        note(f"{_UNFINISHED} {case}")
        try:
            with _cases.plain_settings(target):
                if not case.agrees(kernel):
                    note(f"differs from NumPy in {case}")
                    return
        except Exception as error:
            text = f"{type(error).__name__}: {error}"
            note(f"{NO_VERDICT if _OUT_OF_MEMORY.match(text) else 'fails'} in {case}: {text}")
            return
    note(_trust.PASSED)


def _wait_for_end(has_ended: Callable[[float], bool], last_note: Callable[[], str]) -> bool:
    """Waits while new notes keep coming. Returns False if the trial hangs."""
    seen, since = last_note(), time.monotonic()
    while not has_ended(0.2):
        if (note := last_note()) != seen:
            seen, since = note, time.monotonic()
        elif time.monotonic() - since > (_PATIENCE_TO_START if note == NO_VERDICT else _PATIENCE):
            return False
    return True


def _in_subprocess(kernel: str, family: str, target: Target) -> tuple[str, str]:
    """The last note, and how the trial ended. On a GPU, a fault spoils its whole process."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "PYTHONWARNINGS": "ignore",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # this process holds most of the memory
    }
    device = target.platform, str(target.device.local_hardware_id or 0), target.device_kind
    try:
        with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+b") as log:
            notes = Path(folder, "notes")
            notes.write_text(NO_VERDICT)
            command = [sys.executable, "-P", "-m", _MODULE, kernel, family, str(notes), *device]
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment
            )

            def has_ended(seconds: float) -> bool:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(seconds)
                return process.returncode is not None

            try:
                is_hung = not _wait_for_end(has_ended, notes.read_text)
            finally:
                process.kill()
                has_ended(5)
            log.seek(0)
            last_line = b"".join(log.read().splitlines()[-1:]).decode(errors="replace")
            crash = f"its process ended with status {process.returncode}. {last_line}"
            note = notes.read_text() or NO_VERDICT
            if note.startswith(_UNFINISHED) and process.returncode in _KILLED and not is_hung:
                note = NO_VERDICT
            return note, "it hung" if is_hung else crash.strip(". ")
    except OSError as error:
        return NO_VERDICT, str(error)


def _in_thread(kernel: str, family: str, target: Target) -> tuple[str, str]:
    """The last note, and how the trial ended. A thread escapes the caller's transforms and mesh.

    Notes go to the cache at once, so if a kernel kills this process, the next process knows. Their
    key names the chips, which no other living process can be using.
    """
    chips = socket.gethostname(), os.environ.get("TPU_VISIBLE_CHIPS")
    question = f"How far is {kernel} with {family} on {chips}?"
    if left_over := _cache.read(target, question):
        _cache.write(target, question, None)
        return left_over, "its process ended"
    notes, is_wanted = [NO_VERDICT], threading.Event()

    def note(text: str) -> None:
        notes.append(text)
        if is_wanted.is_set():
            _cache.write(target, question, text)

    def has_ended(seconds: float) -> bool:
        thread.join(seconds)
        return not thread.is_alive()

    thread = threading.Thread(target=_compare, args=(kernel, family, target, note), daemon=True)
    is_wanted.set()
    try:
        thread.start()
        is_hung = not _wait_for_end(has_ended, lambda: notes[-1])
    finally:  # an interrupt is no verdict
        is_wanted.clear()
        _cache.write(target, question, None)
    return notes[-1], "it hung" if is_hung else "its thread failed"


def main(kernel: str, family: str, notes: str, platform: str, number: str, kind: str) -> None:
    jax.config.update("jax_cuda_visible_devices", number)
    device = jax.local_devices(backend=platform)[0]
    if device.device_kind != kind:
        sys.exit(f"A new process finds a {device.device_kind}, not the {kind}.")

    def note(text: str) -> None:
        signal.alarm(2 * _PATIENCE)  # ends a hung trial whose parent was killed
        Path(notes).write_text(text)

    _compare(kernel, family, _backends.target_of(platform, kind, device), note)


if __name__ == "__main__":
    main(*sys.argv[1:])
