"""tests/cli/support/shop.rs describes the modes. `loop` runs an event loop that one coroutine blocks."""

import ast
import asyncio
import copy
import difflib
import inspect
import json
import os
import pprint
import signal
import sys
import textwrap
import threading
import time

# Every round takes equally long, which it would not with steps that grow beyond the cached small integers.
STEPS = list(range(100))
SOURCE = inspect.getsource(textwrap)


def spin(rounds):
    total = 1000
    for step in STEPS * rounds:
        total += step * step % 7
    return total


def sixty():
    return spin(6)


def thirty():
    return spin(3)


def ten():
    return spin(1)


def split():
    for _ in range(200):
        sixty()
        thirty()
        ten()


def library():
    tree = ast.parse(SOURCE)
    list(difflib.unified_diff(SOURCE.splitlines(), ast.unparse(tree).splitlines()))
    words = [ast.dump(node)[:200].split() for node in copy.deepcopy(tree).body]
    pprint.pformat(json.loads(json.dumps(words)))


def nap():
    time.sleep(1000)


def crunch():
    while True:
        split()


def threads():
    sleeper = threading.Thread(target=nap, name="night-porter-of-the-east-wing")
    sleeper.start()
    # A thread that has entered `nap` may still wait for the GIL, so the others start only once it sleeps.
    while sys._current_frames()[sleeper.ident].f_lineno != nap.__code__.co_firstlineno + 1:
        time.sleep(0.001)
    time.sleep(0.001)
    for _ in range(3):
        threading.Thread(target=crunch).start()
    print("ready", flush=True)
    sleeper.join()


def read_config():
    time.sleep(0.1)


async def refresh():
    while True:
        await asyncio.sleep(0)
        read_config()
        for _ in range(5):
            split()


# The first process of a pid namespace gets only the signals that it handles.
signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
if sys.argv[1] == "threads":
    threads()
print("ready", flush=True)
if sys.argv[1] == "loop":
    asyncio.run(refresh())
work = split if sys.argv[1] == "split" else library
while True:
    work()
    print(".", end="", flush=True)
