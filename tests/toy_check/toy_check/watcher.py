from accuracy_kit import Listener


class Batches(Listener):
    def on_inputs(self, inputs):
        self.recording.add_evidence("batch sum", inputs["args"][0].sum())
