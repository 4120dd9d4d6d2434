"""The time and the bytes of a step's collectives between hosts, as runtime/comm and the hooks lay them out.

docs/cluster.md has these formulas in words. No constant here comes from a timing.
"""

import math
from dataclasses import dataclass
from typing import Callable, Iterable

Bucket = list[tuple[int, int]]  # each gradient's rows and columns

# From runtime/comm.
SMALL_BYTES, RADIX, MOST_RELAYED_BYTES, MOST_GATHERED_BYTES = 1 << 15, 4, 2 << 10, 16 << 10
ROUND_BYTES, LEAST_BLOCK_BYTES, MESSAGE_BYTES, ROUNDS_AT_ONCE = 1 << 20, 1 << 14, 63 << 10, 5
MOST_RELAYED_IN_ALL = 128 << 10
NARROWED_ROUND, LEAST_NARROWED_SLICE, VOTE_BYTES = 1 << 23, 1 << 13, 24
# Ethernet, IP and TCP with timestamps; Open MPI's own header; what a frame of 1,514 bytes holds.
FRAME_HEADER, MPI_HEADER, FRAME_PAYLOAD = 66, 22, 1448

POWERSGD_RANK = 4


@dataclass(frozen=True)
class Cluster:
    hosts: int
    slots: int

    @property
    def ranks(self) -> int:
        return self.hosts * self.slots


@dataclass(frozen=True)
class Cost:
    hops: float = 0  # waits of one latency, one after another
    messages: float = 0  # that a rank sends
    host_bytes: float = 0  # that a host sends, with each message's headers
    summed: float = 0  # values that a rank reads to add them up

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(*(mine + theirs for mine, theirs in zip(vars(self).values(), vars(other).values())))

    def link_seconds(self, bits_a_second: float) -> float:
        return 8 * self.host_bytes * (1 + FRAME_HEADER / FRAME_PAYLOAD) / bits_a_second


def total(costs: Iterable[Cost]) -> Cost:
    return sum(costs, Cost())


def pieces(whole: float, most: float) -> list[float]:
    return [min(most, whole - index * most) for index in range(math.ceil(whole / most))]


def on_link(nbytes: float) -> float:
    """Each message has its headers, and is acknowledged."""
    return nbytes + math.ceil(nbytes / MESSAGE_BYTES) * (MPI_HEADER + 2 * FRAME_HEADER)


def directly(on: Cluster, nbytes: float, lanes: int = 1, rounds: int = 1) -> Cost:
    """In each round, `lanes` ranks of every host each send this much to every other host."""
    blocks = rounds * (on.hosts - 1)
    return Cost(
        math.ceil(rounds / ROUNDS_AT_ONCE), blocks * math.ceil(nbytes / MESSAGE_BYTES), lanes * blocks * on_link(nbytes)
    )


def relayed(on: Cluster, nbytes: float) -> Cost:
    """One rank of every host sends this much in all, to up to three others in each step."""
    places = [RADIX**step for step in range(on.hosts) if RADIX**step < on.hosts]
    messages = sum(digit * place < on.hosts for place in places for digit in range(1, RADIX))
    return Cost(len(places), messages, messages * on_link(nbytes / messages))


def gather(on: Cluster, nbytes: float) -> Cost:
    """One rank of every host gives this much to all the others."""
    if on.hosts > RADIX and nbytes <= MOST_GATHERED_BYTES:
        return relayed(on, (on.hosts - 1) * nbytes)
    return total(directly(on, piece) for piece in pieces(nbytes, ROUNDS_AT_ONCE * ROUND_BYTES))


def relay_hops(hosts: int) -> int:
    """A block makes one hop for each digit of its distance that is not 0."""
    places = [RADIX**step for step in range(hosts) if RADIX**step < hosts]
    return sum(distance // place % RADIX > 0 for distance in range(hosts) for place in places)


def vote(on: Cluster) -> Cost:
    """The cross-rank check, or the agreement on f16's scale: up a binomial tree and down again."""
    depth = math.ceil(math.log2(on.ranks))
    return Cost(2 * depth, depth, 2 * on_link(VOTE_BYTES) * (on.hosts - 1) / on.hosts)


def reduction(on: Cluster, count: float, width: int = 4) -> Cost:
    nbytes = count * width
    if nbytes * on.hosts <= SMALL_BYTES:
        return gather(on, nbytes) + Cost(summed=count * (on.hosts + on.slots - 1))
    cuts = 1 if on.hosts == 2 else on.hosts  # two hosts each take the whole
    block = nbytes / cuts
    lanes = max(1, min(on.slots, int(block // LEAST_BLOCK_BYTES)))
    sums = Cost(summed=count * (on.hosts / cuts + (on.slots if on.slots > 1 else 0)) / lanes)
    if on.hosts > RADIX and block <= MOST_RELAYED_BYTES and nbytes <= MOST_RELAYED_IN_ALL:
        return relayed(on, relay_hops(on.hosts) * block) + gather(on, block) + sums
    rounds = math.ceil(block / lanes / max(ROUND_BYTES / lanes / cuts, LEAST_BLOCK_BYTES))
    scatter = directly(on, block / lanes / rounds, lanes, rounds)
    if on.hosts == 2:
        return scatter + sums
    return scatter + (gather(on, block) if rounds == lanes == 1 else scatter) + sums


def all_reduce(on: Cluster, count: float) -> Cost:
    return vote(on) + reduction(on, count) if count else Cost()


def all_gather(on: Cluster, nbytes: float) -> Cost:
    return vote(on) + gather(on, on.slots * nbytes)


def count_of(bucket: Bucket) -> int:
    return sum(rows * columns for rows, columns in bucket)


def halves(on: Cluster, bucket: Bucket, scale: Cost) -> Cost:
    rounds = pieces(count_of(bucket), max(NARROWED_ROUND, LEAST_NARROWED_SLICE * on.ranks))
    return vote(on) + total(scale + reduction(on, count, 2) for count in rounds)


def powersgd(on: Cluster, bucket: Bucket) -> Cost:
    p = q = 0
    for rows, columns in bucket:
        rank = min(rows, columns, POWERSGD_RANK)
        pays = 2 * (rows + columns) * rank < rows * columns
        p, q = p + rows * (rank if pays else columns), q + columns * rank * pays
    return all_reduce(on, p) + all_reduce(on, q)


def batched_powersgd(on: Cluster, bucket: Bucket) -> Cost:
    return total([all_reduce(on, math.ceil(math.sqrt(count_of(bucket))) * POWERSGD_RANK)] * 2)


def quantize(on: Cluster, bucket: Bucket) -> Cost:
    count, block_bytes = count_of(bucket), 8 + 512
    blocks = math.ceil(count / 512)
    words = blocks * block_bytes / 4
    at_once = math.ceil(blocks / math.ceil(on.ranks * words / (count - words)))
    return total(all_gather(on, piece * block_bytes) for piece in pieces(blocks, at_once))


HOOKS: dict[str, Callable[[Cluster, Bucket], Cost]] = {
    "allreduce": lambda on, bucket: all_reduce(on, count_of(bucket)),
    "fp16": lambda on, bucket: halves(on, bucket, vote(on)),
    "bf16": lambda on, bucket: halves(on, bucket, Cost()),
    f"powersgd{{rank={POWERSGD_RANK}}}": powersgd,
    f"batched_powersgd{{rank={POWERSGD_RANK}}}": batched_powersgd,
    "topk": lambda on, bucket: total([all_gather(on, 4 * (count_of(bucket) // 100))] * 2),
    "sign": lambda on, bucket: all_gather(on, count_of(bucket) / 8 + 4 * len(bucket)),
    "quantize": quantize,
}


def step(hook: str, on: Cluster, buckets: list[Bucket]) -> Cost:
    return total(HOOKS[hook](on, bucket) for bucket in buckets)
