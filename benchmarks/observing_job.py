"""The programs that observing.py times: latency|switched_off TURNS

What hooks cost when they are off is less than the difference between two jobs. So one job takes
turns between the real message path and a copy with every test for a hook, tracer or meter cut out.
"""

import ast
import inspect
import random
import re
import statistics
import sys
import textwrap
import time

import harness

import phoenix
from phoenix import P_get_assigned_vps, P_recv, P_send

PING = b"8 bytes!"
TRIPS = 50  # in a turn
OBSERVING = re.compile(r"\b(HOOKS|_message_recorder|_meter|is_timed)\b")


class Cut(ast.NodeTransformer):
    def visit_If(self, node):
        return None if OBSERVING.search(ast.unparse(node.test)) else self.generic_visit(node)

    def visit_Assign(self, node):
        return None if OBSERVING.search(ast.unparse(node)) else node


def compiled(function, is_cut):
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    if is_cut:
        before, tree = ast.dump(tree), Cut().visit(tree)
        assert ast.dump(tree) != before, f"{function.__name__} has nothing to cut"
    module = compile(tree, function.__code__.co_filename, "exec")
    return next(each for each in module.co_consts if inspect.iscode(each))


async def one_way_us(trips):
    is_first, started = 0 in P_get_assigned_vps(), time.perf_counter()
    for _ in range(trips):
        if is_first:
            await P_send(2**64 - 1, PING)
            await P_recv()
        else:
            await P_send(0, (await P_recv())[1])
    return (time.perf_counter() - started) / trips / 2 * 1e6


async def switched_off(turns):
    from phoenix._runtime.delivery import Delivery
    from phoenix._runtime.waiting import Waiting

    path = phoenix.P_send, phoenix.P_recv, Delivery.send, Delivery.arrive, Waiting.spin
    kinds = {"real": False, "cut": True, "cut again": True}
    codes = {kind: [compiled(each, is_cut) for each in path] for kind, is_cut in kinds.items()}
    times, order = {kind: [] for kind in kinds}, random.Random(0)
    for _ in range(turns):
        for kind in order.sample(list(kinds), len(kinds)):
            for function, code in zip(path, codes[kind], strict=True):
                function.__code__ = code
            await one_way_us(10)
            times[kind].append(await one_way_us(TRIPS))

    def extra_percent(kind):
        pairs = zip(times[kind], times["cut"], strict=True)
        return 100 * statistics.median(ours / cut - 1 for ours, cut in pairs)

    figures = {
        "real": extra_percent("real"),
        "control": extra_percent("cut again"),
    }
    await phoenix.once(lambda: harness.report(figures))


async def latency(turns):
    figures = {"us": statistics.median([await one_way_us(TRIPS) for _ in range(turns)])}
    await phoenix.once(lambda: harness.report(figures))


if __name__ == "__main__":
    phoenix.run({"latency": latency, "switched_off": switched_off}[sys.argv[1]], int(sys.argv[2]))
