"""Few cases that hold every pair of choices."""

import itertools


def cases(axes, refusal, has_meaning=lambda case: True):
    """A pair that can train is always in a case that can. `refusal` says why some choices cannot, together."""

    def pairs(case):
        return set(itertools.combinations(case.items(), 2))

    every = [case for values in itertools.product(*axes.values()) if has_meaning(case := dict(zip(axes, values)))]
    possible = [(case, pairs(case)) for case in every if not refusal(case)]
    left = set().union(*(held for _, held in possible))
    for pair in sorted(set().union(*map(pairs, every)) - left):
        holding = [case for case in every if pairs(case) >= {pair}]
        yield next((case for case in holding if refusal(case) == refusal(dict(pair))), holding[0])
    while left:
        case, held = max(possible, key=lambda candidate: len(candidate[1] & left))
        left -= held
        yield case
