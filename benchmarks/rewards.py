"""Seconds to score episodes with an async reward that waits, with the default settings, start-up included.

Usage: rewards.py [EPISODES]. It fails if 512 that each wait 2 s take 10 s.
"""

import asyncio
import sys
import time

from archspan.config.reward import RewardConfig
from archspan.rewards.pool import RewardPool

EPISODES, WAIT_S, LIMIT_S = 512, 2, 10


async def judge(solution_str):
    await asyncio.sleep(WAIT_S)
    return int(solution_str)


def main():
    episodes = int(sys.argv[1]) if len(sys.argv) > 1 else EPISODES
    started, cpu = time.monotonic(), time.process_time()
    with RewardPool(RewardConfig(function=f"{__file__}:judge")) as pool:
        loaded = time.monotonic()
        pending = [pool.submit({"solution_str": str(number)}) for number in range(episodes)]
        assert [score.result().value for score in pending] == list(range(episodes))
        ended = time.monotonic()
    print(
        f"{episodes} rewards that each wait {WAIT_S} s: {ended - loaded:.1f} s, after {loaded - started:.1f} s "
        f"to start. The caller spent {(time.process_time() - cpu) / episodes * 1000:.2f} ms of CPU on each."
    )
    if episodes == EPISODES and ended - started >= LIMIT_S:
        sys.exit(f"That is not under {LIMIT_S} s.")


if __name__ == "__main__":
    main()
