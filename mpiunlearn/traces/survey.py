"""A client's survey of the rows that it still has, from which the encoding is derived again."""

import torch

from mpiunlearn.traces.base import Trace

SURVEY = "survey"


class SurveyTrace(Trace):
    """It is JSON under the client's number, so the sum over the stayers is all their surveys side by side."""

    name = SURVEY
    history_free = True

    def prepare(self) -> None:
        text = self.client.rows.survey(self.client.id).model_dump_json()
        self.tensors = {str(self.client.id): torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)}

    def on_rescale(self) -> None:
        pass
