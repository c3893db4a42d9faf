"""An engine that is not vLLM: a step either prefills or decodes, and a prompt goes on in chunks, as in SGLang."""

from harness.steplog.clock import HostClock
from harness.steplog.step import AdmittedRequest, ScheduledBatch, ScheduledTokens
from harness.steplog.writer import StepLogWriter, claim_replica

CHUNK_TOKENS = 8


class Engine:
    def __init__(self, folder, clock=None):
        self.replica = claim_replica(folder)
        self.writer = StepLogWriter(folder, self.replica, clock or HostClock())
        self.given = []  # each step's prefill and decode tokens, by request
        self._lengths, self._finished = {}, []

    def prefill(self, name, prompt_tokens, cached_tokens=0, began_ns=0, received_ns=3):
        for at in range(cached_tokens, prompt_tokens, CHUNK_TOKENS):
            tokens = min(CHUNK_TOKENS, prompt_tokens - at)
            request = AdmittedRequest(f"rid/{name}", name, prompt_tokens, at, received_ns, queued_ns=received_ns + 1)
            self._tell(ScheduledBatch({request.engine_id: tokens}, {request.engine_id}, admitted=[request]))
            self._run(ScheduledTokens(tokens, 0, 1, at + tokens), began_ns)
            self.given.append({name: (tokens, 0)})
        self._lengths[name] = prompt_tokens

    def decode(self, began_ns=0):
        ids = [f"rid/{name}" for name in self._lengths]
        tokens, lengths = dict.fromkeys(ids, 1), list(self._lengths.values())
        if self._finished or not self.writer.decoded_the_same(tokens):
            self._tell(ScheduledBatch(tokens, set(), continuing=ids, continuing_context_tokens=lengths))
        self._run(ScheduledTokens(0, len(ids), len(ids), sum(lengths) + len(ids)), began_ns)
        self.given.append(dict.fromkeys(self._lengths, (0, 1)))
        self._lengths = {name: length + 1 for name, length in self._lengths.items()}

    def finish(self, name):
        del self._lengths[name]
        self._finished.append(f"rid/{name}")

    def _tell(self, batch):
        self.writer.scheduled(batch._replace(finished=self._finished))
        self._finished = []

    def _run(self, tokens, began_ns):
        self.writer.step_began(tokens, began_ns)
        self.writer.step_ended()


def tokens_by_step(step_log):
    rows, spans = [{} for _ in step_log.steps.end_ns], step_log.spans
    for at, request in enumerate(spans.request):
        name = step_log.requests.request_id[request].decode()
        for step in range(spans.first_step[at], spans.end_step[at]):
            rows[step][name] = (spans.prefill_tokens[at], spans.decode_positions[at])
    return rows
