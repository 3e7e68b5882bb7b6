"""How a command line ended."""

import json
from dataclasses import dataclass


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    def failed(self, status, *phrases):
        """With one message that has the phrases, and nothing else."""
        assert self.out == "" and self.err.startswith("error: ") and self.err.count("\n") == 1, self.err
        return self.ends_in_error(status, *phrases)

    def ends_in_error(self, status, *phrases):
        """With one error that has the phrases, after any lines of progress."""
        last = self.err.splitlines()[-1]
        assert (self.status, self.err.count("error: ")) == (status, 1), self.err
        assert last.startswith("error: ") and all(phrase in last for phrase in phrases), self.err
        return True
