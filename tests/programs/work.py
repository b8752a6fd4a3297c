"""Computes and allocates. The argument is the seconds to work."""

import sys
import time


def checksum(seed):
    words = {}
    for step in range(3000):
        word = str(seed * step % 977)
        words[word] = words.get(word, 0) + step
    return len(words)


def serve(seconds):
    seed = 1
    while time.process_time() < seconds:
        seed += checksum(seed)


print("ready", flush=True)
serve(float(sys.argv[1]))
