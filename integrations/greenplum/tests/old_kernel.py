"""Runs a command as if on Linux before 4.14, whose madvise() knows no MADV_WIPEONFORK."""

import ctypes
import errno
import os
import platform
import struct
import sys

MADVISE = {"x86_64": 28, "aarch64": 233}
MADV_WIPEONFORK = 18

# From linux/filter.h, linux/seccomp.h and linux/prctl.h.
LOAD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
CALL_OFFSET, THIRD_ARGUMENT_OFFSET = 0, 32
FAIL, ALLOW = 0x00050000, 0x7FFF0000
PR_SET_SECCOMP, SECCOMP_MODE_FILTER = 22, 2


def main() -> None:
    steps = [
        (LOAD, 0, 0, CALL_OFFSET),
        (JUMP_IF_EQUAL, 0, 3, MADVISE[platform.machine()]),
        (LOAD, 0, 0, THIRD_ARGUMENT_OFFSET),
        (JUMP_IF_EQUAL, 0, 1, MADV_WIPEONFORK),
        (RETURN, 0, 0, FAIL | errno.EINVAL),
        (RETURN, 0, 0, ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    if ctypes.CDLL(None).prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, program, 0, 0) != 0:
        sys.exit("could not install a seccomp filter")
    os.execvp(sys.argv[1], sys.argv[1:])


if __name__ == "__main__":
    main()
