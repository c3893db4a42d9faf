"""A KV connector that moves nothing, and takes TRANSFER_S for it. Dummy weights give nonsense anyway."""

import time
from dataclasses import dataclass

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata

TRANSFER_S = 0.05


@dataclass
class Begun(KVConnectorMetadata):
    requests: list


class SlowConnector(KVConnectorBase_V1):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self._begun, self._due = [], {}

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return request.num_prompt_tokens - num_computed_tokens, True

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if num_external_tokens:
            self._begun.append(request.request_id)

    def build_connector_meta(self, scheduler_output):
        begun, self._begun = self._begun, []
        return Begun(begun)

    def start_load_kv(self, forward_context, **kwargs):
        self._due |= dict.fromkeys(self._get_connector_metadata().requests, time.time() + TRANSFER_S)

    def get_finished(self, finished_req_ids):
        arrived = {name for name, due in self._due.items() if due <= time.time()}
        self._due = {name: due for name, due in self._due.items() if name not in arrived}
        return None, arrived

    def wait_for_layer_load(self, layer_name):
        pass

    def save_kv_layer(self, *args, **kwargs):
        pass

    def wait_for_save(self):
        pass
