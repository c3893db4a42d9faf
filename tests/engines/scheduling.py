"""Requests for a real scheduler and a simulated one alike. Each comes at a `turn` of the engine's loop.

One with `after` also waits until the engine has let go of that request, and holds up those behind it.
"""

from collections import deque

from harness.analysis.traffic.conversations import Piece, planned_turns
from harness.analysis.traffic.lengths import Shape, Turn

_OWN_PROMPT, _OWN_ANSWER = 10**5, 10**6  # plus a request's number: the token that each is made of


def independent_requests(draw):
    """Of which many begin alike."""
    longest, shared_share, gap = draw.choice([60, 250, 700]), draw.choice([0, 0.8]), draw.choice([1, 8, 40])
    requests, turn = [], 0
    for number in range(30):
        turn += draw.randint(0, gap)
        blocks = [draw.randint(0, 1) for _ in range(draw.randint(1, 5))] if draw.random() < shared_share else []
        shape = Shape(draw.randint(1, longest), draw.choice([1, 2, *range(3, 200, 9)]), tuple(blocks))
        text = [1000 * at + block for at, block in enumerate(blocks) for _ in range(shape.block_tokens)]
        prompt = (text + [_OWN_PROMPT + number] * shape.prompt_tokens)[: shape.prompt_tokens]
        requests.append(_request(turn, None, prompt, next(planned_turns(shape, number))))
    return requests


def conversations(draw):
    """Eight at once, with two system prompts. A turn has the prompt and the answer before it."""
    prefix_tokens, gap = draw.choice([0, 40, 128]), draw.choice([1, 8, 40])

    def new_text():
        return Shape(draw.randint(1, 70), draw.choice([1, 2, *range(3, 90, 9)]))

    open_ones = []
    for number in range(8):
        first, prefix = new_text(), number % 2
        later = tuple(Turn(new_text()) for _ in range(draw.randint(1, 4)))
        shape = Shape(prefix_tokens + first.prompt_tokens, first.output_tokens, (prefix,), (prefix_tokens,), later)
        open_ones.append((deque(planned_turns(shape, number)), [prefix] * prefix_tokens, None))
    requests, turn = [], 0
    while open_ones:
        turns, history, before = open_ones.pop(draw.randrange(min(len(open_ones), 3)))
        planned, number = turns.popleft(), len(requests)
        turn += draw.randint(0, gap)
        prompt = history + [_OWN_PROMPT + number] * (planned.prompt_tokens - len(history))
        requests.append(_request(turn, before, prompt, planned))
        if turns:
            open_ones.append((turns, prompt + [_OWN_ANSWER + number] * planned.output_tokens, number))
    return requests


def _request(turn, after, prompt, planned):
    return {
        "turn": turn,
        "after": after,
        "prompt": prompt,
        "output_tokens": planned.output_tokens,
        "pieces": planned.pieces,
    }


def simulated_steps(scheduler, workload, served_in):
    """The steps as the programs print them, and the requests. Like steps are completed together, as in a simulation."""
    arrivals, steps, requests = deque(workload["requests"]), [], []

    def is_due(asked):
        before = None if asked["after"] is None else requests[asked["after"]]
        return asked["turn"] <= len(steps) and before not in scheduler.running and before not in scheduler.waiting

    while arrivals or scheduler.running or scheduler.waiting:
        while arrivals and is_due(arrivals[0]):
            asked = arrivals.popleft()
            pieces = list(map(Piece._make, asked["pieces"]))
            requests.append(scheduler.request(len(requests), len(asked["prompt"]), asked["output_tokens"], pieces))
            scheduler.waiting.append(requests[-1])
        scheduler.schedule()
        if not (scheduler.decodes or scheduler.prefilling):
            steps.append([])
            scheduler.complete(0)
            continue
        most = max(arrivals[0]["turn"] - len(steps), 1) if arrivals else 10**6
        count = 1 if scheduler.prefilling else scheduler.like_steps(most)
        steps += [served_in(scheduler, step) for step in range(scheduler.step, scheduler.step + count)]
        scheduler.complete(count)
    return steps, requests


def served_in(scheduler, step):
    """Each request's number, its tokens in the step, and the length that it had."""
    chunks = [[one.number, one.chunk_tokens, one.computed_tokens] for one in scheduler.prefilling]
    decodes = [one for one in scheduler.running if one.decodes_from and scheduler.decodes]
    assert len(decodes) == scheduler.decodes
    return sorted(chunks + [[one.number, 1, one.computed_tokens + step - one.decodes_from] for one in decodes])
