"""Compiling for another form of this processor."""

from benday.cpu.backend import CpuBackend
from benday.runtime.session_memory import SessionMemory


def memory_for(target, threads):
    memory = SessionMemory(threads)
    memory.backend = CpuBackend(threads, target)
    return memory
