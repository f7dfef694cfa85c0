"""Notes the time at which each row is reached."""

import time

reached = []


def handler(data, ctx):
    def note(row):
        reached.append(time.perf_counter())

    ctx.job.each("rows", {}, note)
