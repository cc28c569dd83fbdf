"""A plug-in store with every optional method."""

import numpy as np

import stepwire as sw


class DurableStore(sw.Store):
    """SGD from zeros, scaled by the option `by`. It outlives its servers, as a disk would."""

    def __init__(self):
        self.rows, self.clocks, self.settings, self.states = {}, {}, {}, {}
        self.dead, self._dies_after_applying = False, None

    def die_in_the_next_step(self, applied):
        """From then on every call fails and changes nothing, so the server answers no more."""
        self._dies_after_applying = applied

    def open(self, name, dim, settings):
        self.settings[name] = settings
        self.rows.setdefault(name, {})
        return self.clocks.setdefault(name, 0)

    def pull(self, name, keys, initial):
        absent = np.zeros(self.settings[name]["dim"], np.float32)
        return [self.rows[name].get(key, absent) for key in keys.tolist()]

    def apply(self, name, keys, grads, step, lr):
        assert step == self.clocks[name]
        applies, self._dies_after_applying = self._dies_after_applying, None
        self.dead |= applies is not None
        if applies is not False:
            rate = np.float32(lr * self.settings[name]["optimizer"].get("options", {}).get("by", 1))
            for key, grad in zip(keys.tolist(), grads, strict=True):
                self.rows[name][key] = self.rows[name].get(key, 0) - rate * grad
            self.clocks[name] = step + 1
        if self.dead:
            raise OSError("the power is off")

    def close(self, name):
        pass

    def assign(self, name, keys, rows, replace):
        assert len(set(keys.tolist())) == len(keys)
        new = dict(zip(keys.tolist(), rows.copy(), strict=True))
        self.rows[name] = self.rows[name] | new if replace else new | self.rows[name]

    def delete(self, name, keys):
        for key in keys.tolist():
            self.rows[name].pop(key, None)

    def count_rows(self, name):
        return len(self.rows[name])

    def save_state(self, name, state):
        if self.dead:
            raise OSError("the power is off")
        self.states[name] = state

    def list_tables(self):
        return self.states
