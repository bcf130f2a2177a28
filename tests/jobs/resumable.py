from tests.training import make_batch


class Resumable:
    """A stateful loader: a checkpoint keeps its place."""

    def __init__(self, length, offset=0):
        self.length, self.offset, self.position = length, offset, 0

    def __len__(self):
        return self.length

    def __iter__(self):
        self.position %= self.length
        while self.position < self.length:
            self.position += 1
            yield make_batch(self.offset + self.position)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]
