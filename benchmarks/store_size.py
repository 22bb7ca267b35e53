"""Time and memory of look-ups, as a store in a folder grows."""

import hashlib
import os
import random
import statistics
import tempfile
import time
import tracemalloc

import click

from raycompile.jobs.store_spec import Name
from raycompile.store.store import Store


def _name(number):
    return Name("kernels", hashlib.sha256(str(number).encode()).hexdigest())


def _look_up(folder, names):
    """Microseconds for each, opening the store included."""
    for name in names:
        start = time.perf_counter()
        Store(folder).get(name)
        yield (time.perf_counter() - start) * 1e6


@click.command(help=__doc__)
def main():
    chance, filled = random.Random(0), 0
    click.echo("| Entries | Hit, µs | Miss, µs | Peak allocated, kB |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        store = Store(folder)
        for size in (10_000, 100_000):
            for number in range(filled, size):
                store.put(_name(number), os.urandom(4000), 2**62)
            filled = size
            hits = [_name(chance.randrange(size)) for _ in range(5000)]
            misses = [_name(-1 - number) for number in range(5000)]
            hit, miss = (statistics.median(_look_up(folder, names)) for names in (hits, misses))
            tracemalloc.start()
            max(_look_up(folder, hits))
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            click.echo(f"| {size:,} | {hit:.0f} | {miss:.0f} | {peak / 1e3:.0f} |")


if __name__ == "__main__":
    main()
